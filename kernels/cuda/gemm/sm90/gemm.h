/* Hopper's projections, each with its norm and epilogue in the same kernel. */
#pragma once

#include "kernels/cuda/gemm/epilogue.h"
#include "kernels/cuda/gemm/quantize_rows.h"
#include "kernels/cuda/runtime/step.h"

namespace st::sm90 {

using Gemm = void(st_step *step, const Epilogue &epilogue, const uint16_t *in,
                  const uint16_t *weights, uint32_t rows);

Gemm few_row_gemm, many_row_gemm;

constexpr uint32_t FEW_ROWS = 128, GEMV_ROWS = 4, STREAM_ROWS = 32;
/* With more, few_row_gemm has no registers left for norms over heads. */
constexpr uint32_t HEAD_NORM_ROWS = 64;

/* The rows in a tile of coded_gemm, for groups that usually have this many. */
inline uint32_t coded_tile_rows(uint32_t rows) {
    return rows > 64 ? 128 : 64;
}

/* The same for a dense fp8_gemm. A small matrix would leave most of the card idle, so its rows are
 * cut into two tiles. */
inline uint32_t fp8_tile_rows(const Codes &codes, uint32_t rows) {
    bool small = uint64_t{codes.features} * codes.inputs < 16 << 20;
    return !small || rows > FEW_ROWS ? 128 : rows > 64 ? 64 : 32;
}

/* Products with codes. `in` has had its norm. With experts, the epilogue's features are those of
 * one, and its bias is for all. Tiles have 64 or 128 rows, and in FP8 also 32. */
void coded_gemm(Device *device, const Epilogue &epilogue, const uint16_t *in, const Codes &codes,
                uint32_t rows, const RowGroups &groups);
void fp8_gemm(Device *device, const Epilogue &epilogue, Fp8Rows in, const Codes &codes,
              uint32_t rows, const RowGroups &groups);

/* Likewise, for tiles of 16 or 32 rows and an epilogue that gates or only stores. */
void coded_stream(Device *device, const Epilogue &epilogue, const uint16_t *in, const Codes &codes,
                  uint32_t rows, const RowGroups &groups);

/* Of an RMS norm that has yet to be applied, if `values` is not null. */
struct Gains {
    const float *values;
    float scale;
};

/* For tiles of up to GEMV_ROWS rows. It returns false and does nothing if they do not fit. */
bool coded_gemv(Device *device, Epilogue epilogue, const uint16_t *in, Gains gains,
                const Codes &codes, uint32_t rows, const RowGroups &groups);

/* A tile must hold whole heads. */
inline bool fuses(const Epilogue &epilogue) {
    uint32_t dim = epilogue.cache.head_dim;
    return epilogue.kind != Epilogue::QKV || dim == 64 || dim == 128;
}

/* Whether it can run this shape, and is then faster than cuBLASLt and an epilogue kernel. */
bool many_row_gemm_suits(const Device *device, const Epilogue &epilogue, uint32_t rows);

/* The same kernel, for a shape that suits it, and for codes and rows that have one scale a row. */
void many_row_fp8_gemm(Device *device, Epilogue epilogue, Fp8Rows in, const Codes &codes);

/* Null leaves the product to cuBLASLt. */
inline Gemm *choose_gemm(const Device *device, const Epilogue &epilogue, uint32_t rows) {
    if (!fuses(epilogue))
        return nullptr;
    if (rows <= FEW_ROWS)
        return few_row_gemm;
    return many_row_gemm_suits(device, epilogue, rows) ? many_row_gemm : nullptr;
}

} // namespace st::sm90
