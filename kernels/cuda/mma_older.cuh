/* What mma.cuh offers, for cards before sm_80, and so in fp16 alone. Turing has tensor cores of
 * half the depth. Volta's want another layout, so it makes the same products with plain sums. */
#pragma once

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/warp.cuh"

namespace st {

#if __CUDA_ARCH__ >= 750

__device__ inline void mma_half_depth(float *sums, uint32_t top, uint32_t bottom, uint32_t b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(top), "r"(bottom), "r"(b));
}

#else

/* Out of line, since a kernel has hundreds. Each quad of lanes holds a row of `a`, a column of `b`.
 */
static __device__ __noinline__ float4 products_half_depth(uint32_t top, uint32_t bottom,
                                                          uint32_t b) {
    auto dot = [](float2 x, float2 y) { return x.x * y.x + x.y * y.y; };
    auto from = [](uint32_t bits, int lane) {
        return unpack<ST_DTYPE_FP16>(warp_read(bits, lane));
    };
    int row = lane_index() / 4 * 4, column = lane_index() % 4 * 8;
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 upper = from(top, row + i), lower = from(bottom, row + i);
        float2 left = from(b, column + i), right = from(b, column + 4 + i);
        sums =
            sums + float4{dot(upper, left), dot(upper, right), dot(lower, left), dot(lower, right)};
    }
    return sums;
}

__device__ inline void mma_half_depth(float *sums, uint32_t top, uint32_t bottom, uint32_t b) {
    float4 products = products_half_depth(top, bottom, b);
    sums[0] += products.x;
    sums[1] += products.y;
    sums[2] += products.z;
    sums[3] += products.w;
}

/* `byte` of the row whose address `lane` gave. */
template <typename T>
__device__ inline uint32_t matrix_element(uint32_t address, int lane, int byte) {
    return *static_cast<const T *>(__cvta_shared_to_generic(warp_read(address, lane) + byte));
}

__device__ inline uint4 load_matrices(uint32_t address) {
    auto pair = [&](int matrix) {
        return matrix_element<uint32_t>(address, matrix * 8 + lane_index() / 4,
                                        lane_index() % 4 * 4);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

__device__ inline uint4 load_matrices_transposed(uint32_t address) {
    auto pair = [&](int matrix) {
        int row = matrix * 8 + lane_index() % 4 * 2, byte = lane_index() / 4 * 2;
        uint32_t low = matrix_element<uint16_t>(address, row, byte);
        return low | matrix_element<uint16_t>(address, row + 1, byte) << 16;
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

#endif

/* No device with this code opens in bf16. */
template <st_dtype TYPE>
__device__ inline void mma(float *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (TYPE == ST_DTYPE_BF16)
        __trap();
    mma_half_depth(sums, a[0], a[1], b0);
    mma_half_depth(sums, a[2], a[3], b1);
}

__device__ inline void copy_async(uint32_t to, const void *from, bool real) {
    *static_cast<uint4 *>(__cvta_shared_to_generic(to)) =
        real ? *static_cast<const uint4 *>(from) : uint4{};
}

__device__ inline void commit_copies() {
}

template <int PENDING> __device__ inline void wait_for_copies() {
}

} // namespace st
