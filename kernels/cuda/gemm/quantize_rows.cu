#include "kernels/cuda/gemm/quantize_rows.h"

#include <cuda_fp8.h>

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/runtime/launch.cuh"
#include "kernels/cuda/warp.cuh"

namespace st {
namespace {

constexpr int PIECE = 16, EACH = 2; /* columns; and the pieces that a thread holds */

__device__ inline uint32_t e4m3_pair(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ inline uint4 pack_piece(const float4 (&fours)[4], float inverse) {
    float4 a = fours[0] * inverse, b = fours[1] * inverse;
    float4 c = fours[2] * inverse, d = fours[3] * inverse;
    return {e4m3_pair(a.x, a.y) | e4m3_pair(c.x, c.y) << 16,
            e4m3_pair(a.z, a.w) | e4m3_pair(c.z, c.w) << 16,
            e4m3_pair(b.x, b.y) | e4m3_pair(d.x, d.y) << 16,
            e4m3_pair(b.z, b.w) | e4m3_pair(d.z, d.w) << 16};
}

__device__ inline float largest_of(float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

__device__ inline float scale_for(float largest) {
    return fmaxf(largest, 0x1p-100F) / ST_E4M3_MAX;
}

/* A block takes a row. The norm's factor goes into the scale, so one reduction finds both. */
template <st_dtype TYPE>
__global__ __launch_bounds__(MAX_QUANTIZED_WIDTH / PIECE /
                             EACH) void quantize_row(Fp8Rows out, const uint16_t *x, uint32_t width,
                                                     uint32_t row_bytes, const float *gains,
                                                     float epsilon, uint32_t rows) {
    __shared__ float2 by_warp[WARP];
    float4 fours[EACH][4];
#pragma unroll
    for (int n = 0; n < 4 * EACH; n++) {
        uint32_t column = (n / 4 * blockDim.x + threadIdx.x) * PIECE + n % 4 * 4;
        fours[n / 4][n % 4] = gains && column < width ? load4(gains + column) : float4{1, 1, 1, 1};
    }
    start_next_kernel();
    wait_for_earlier_kernels();
    uint32_t row = blockIdx.x;
    uint4 bits[EACH][2];
#pragma unroll
    for (int n = 0; n < 2 * EACH; n++) {
        uint32_t column = (n / 2 * blockDim.x + threadIdx.x) * PIECE + n % 2 * 8;
        bits[n / 2][n % 2] =
            row < rows && column < width
                ? *reinterpret_cast<const uint4 *>(x + size_t{row} * width + column)
                : uint4{};
    }
    float squares = 0, largest[EACH] = {};
#pragma unroll
    for (int n = 0; n < 4 * EACH; n++) {
        uint4 eight = bits[n / 4][n / 2 % 2];
        float4 v = unpack4<TYPE>(n % 2 ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y});
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        v = v * fours[n / 4][n % 4];
        largest[n / 4] = fmaxf(largest[n / 4], largest_of(v));
        fours[n / 4][n % 4] = v;
    }
    float2 whole = {warp_sum(squares), warp_max(fmaxf(largest[0], largest[1]))};
    if (lane_index() == 0)
        by_warp[threadIdx.x / WARP] = whole;
    __syncthreads();
    whole = lane_index() * WARP < blockDim.x ? by_warp[lane_index()] : float2{};
    whole = {warp_sum(whole.x), warp_max(whole.y)};
    float factor = gains ? norm_factor(whole.x, width, epsilon) : 1;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        uint32_t column = (i * blockDim.x + threadIdx.x) * PIECE;
        float scale = scale_for(out.by_block ? warp_max<8>(largest[i]) : whole.y);
        if (column >= row_bytes)
            continue;
        *reinterpret_cast<uint4 *>(out.codes + size_t{row} * row_bytes + column) =
            pack_piece(fours[i], 1 / scale);
        if (out.by_block ? column % 128 == 0 : column == 0)
            out.scales[column / 128 * out.rows + row] = scale * factor;
    }
}

constexpr int GATED_THREADS = 128;

/* A thread takes a piece of a row. */
template <st_dtype TYPE>
__global__ __launch_bounds__(GATED_THREADS) void quantize_gated_piece(Fp8Rows out,
                                                                      const uint16_t *products,
                                                                      st_gate kind, uint32_t width,
                                                                      uint32_t rows) {
    start_next_kernel();
    wait_for_earlier_kernels();
    size_t row = blockIdx.x, column = (blockIdx.y * GATED_THREADS + threadIdx.x) * PIECE;
    uint4 bits[2][2] = {}; // [the gate, the up projection][eight columns]
#pragma unroll
    for (int n = 0; n < 4 && row < rows && column < width; n++)
        bits[n / 2][n % 2] = *reinterpret_cast<const uint4 *>(products + (2 * row + n / 2) * width +
                                                              column + n % 2 * 8);
    float4 fours[4];
    float largest = 0;
#pragma unroll
    for (int n = 0; n < 4; n++) {
        auto four_of = [&](uint4 eight) {
            return unpack4<TYPE>(n % 2 ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y});
        };
        float4 gate = four_of(bits[0][n / 2]), up = four_of(bits[1][n / 2]);
        fours[n] = {gated(kind, gate.x, up.x), gated(kind, gate.y, up.y), gated(kind, gate.z, up.z),
                    gated(kind, gate.w, up.w)};
        largest = fmaxf(largest, largest_of(fours[n]));
    }
    float scale = scale_for(warp_max<8>(largest));
    if (column >= width)
        return;
    *reinterpret_cast<uint4 *>(out.codes + row * width + column) = pack_piece(fours, 1 / scale);
    if (column % 128 == 0)
        out.scales[column / 128 * out.rows + row] = scale;
}

} // namespace

void quantize_rows(Device *device, Fp8Rows out, const uint16_t *x, const Codes &weights,
                   const float *gains, float epsilon, uint32_t rows) {
    uint32_t threads = ST_ROUND_UP(ST_CEIL_DIV(weights.row_bytes, PIECE * EACH), WARP);
    launch(device, {"quantize_row", out.rows, threads}, ST_KERNEL_FOR(device, quantize_row), out, x,
           weights.inputs, weights.row_bytes, gains, epsilon, rows);
}

void quantize_gated(Device *device, Fp8Rows out, const uint16_t *products, const Epilogue &epilogue,
                    uint32_t rows) {
    dim3 grid(out.rows, ST_CEIL_DIV(epilogue.width, GATED_THREADS * PIECE));
    launch(device, {"quantize_gated_piece", grid, GATED_THREADS},
           ST_KERNEL_FOR(device, quantize_gated_piece), out, products, epilogue.gate,
           epilogue.width, rows);
}

} // namespace st
