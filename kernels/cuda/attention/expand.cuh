/* Expands an FP8 cache's codes to the 16-bit type, two at a time and exactly, on any card.
 *
 * A code's bits are moved to their places in the wider type, and one product then mends the
 * exponent's bias and applies the token's scale. No code expands to NaN, so a factor of 0 hides
 * whatever an unwritten slot holds. */
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/element.cuh"

namespace st {

/* One 16-bit factor. The exponent of NaN gives infinity, and its codes are 0. */
template <st_dtype TYPE> __device__ inline uint32_t expansion_factor(uint32_t exponent) {
    constexpr int POWER = ST_KV_LEAST_POWER - expansion_shift(TYPE);
    if constexpr (TYPE == ST_DTYPE_BF16)
        return min(exponent + 4 * (127 + 120 + POWER), 4 * 255U) << 5;
    else
        return min(exponent + 4 * (15 + 8 + POWER), 4 * 31U) << 8;
}

constexpr uint32_t BOTH_HALVES = 0x10001;

/* Bytes LOW and HIGH of `codes`, times the low and the high half of `factors`. */
template <st_dtype TYPE, int LOW, int HIGH>
__device__ inline uint32_t expand(uint32_t codes, uint32_t factors) {
    uint32_t pair;
    // Each byte is followed by eight copies of its sign.
    asm("prmt.b32 %0, %1, 0, %2;"
        : "=r"(pair)
        : "r"(codes), "n"(0x8080 + LOW * 0x11 + HIGH * 0x1100));
    if constexpr (TYPE == ST_DTYPE_FP16) {
        asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(pair << 7 & 0xBF80BF80), "r"(factors));
    } else {
#if __CUDA_ARCH__ >= 800
        asm("fma.rn.bf16x2 %0, %1, %2, %3;"
            : "=r"(pair)
            : "r"(pair << 4 & 0x87F087F0), "r"(factors), "r"(0x80008000));
#endif
    }
    return pair;
}

template <st_dtype TYPE>
__device__ inline uint4 expand_eight(uint32_t first, uint32_t second, uint32_t factors) {
    return {expand<TYPE, 0, 1>(first, factors), expand<TYPE, 2, 3>(first, factors),
            expand<TYPE, 0, 1>(second, factors), expand<TYPE, 2, 3>(second, factors)};
}

} // namespace st
