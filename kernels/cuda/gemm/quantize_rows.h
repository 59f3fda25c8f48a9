/* Rounding activations to FP8, for the tensor cores that multiply two FP8 operands. */
#pragma once

#include "kernels/cuda/gemm/epilogue.h"
#include "kernels/cuda/gemm/matrix.h"

namespace st {

constexpr uint32_t MAX_QUANTIZED_WIDTH = 32768;

/* cuBLASLt wants a multiple of this many rows where they have several scales. */
constexpr uint32_t FP8_ROW_MULTIPLE = 4;

struct Fp8Rows {
    uint8_t *codes; /* [rows][the weights' row_bytes], in the order of the weights' codes */
    float *scales;  /* [rows], or [inputs / 128][rows] if `by_block` */
    uint32_t rows;  /* those past the real ones are zero */
    bool by_block;
};

/* Whether the device can multiply these codes by FP8 rows. */
inline bool takes_fp8_rows(const Device *device, const Codes &codes) {
    return device->sm90 && codes.coding == Coding::FP8 && (!codes.scales || codes.block_scales) &&
           codes.row_bytes <= MAX_QUANTIZED_WIDTH;
}

/* `x` is the input of `weights`. Unless `gains` is null, an RMS norm comes first. */
void quantize_rows(Device *device, Fp8Rows out, const uint16_t *x, const Codes &weights,
                   const float *gains, float epsilon, uint32_t rows);

/* Gates products[rows][2 × the epilogue's width], and rounds the result with a scale for each
 * block. The width is a multiple of 128. */
void quantize_gated(Device *device, Fp8Rows out, const uint16_t *products, const Epilogue &epilogue,
                    uint32_t rows);

} // namespace st
