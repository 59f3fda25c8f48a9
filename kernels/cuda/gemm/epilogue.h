/* What becomes of a projection's products, whichever kernel makes them. */
#pragma once

#include "kernels/cuda/runtime/batch.h"

namespace st {

struct Epilogue {
    enum Kind { QKV, ADD, GATED, LOGITS, ACTIVATED } kind;
    st_activation activation;
    st_gate gate;
    void *out;         /* for QKV, the queries */
    uint32_t width;    /* of `out` */
    uint32_t features; /* of the matrix */
    const float *bias; /* or null */
    bool scaled;       /* products are of raw rows, and lack the norm's factor */
    /* The kernel before is a product of few rows with the same input, which starts this one only
     * after its own wait. So few_row_gemm need not wait for it. */
    bool overlaps;
    uint32_t inputs;
    float epsilon, unscale; /* the matrix's; cuBLASLt applies the second itself */
    /* For QKV alone. */
    const Row *rows;
    const float *rotations;
    const float *head_gains; /* the matrix's; only the kernels with a Finisher apply them */
    st_kv_cache cache;
    uint32_t layer, heads, rotated_dims;
    float kv_inverse_factors[2]; /* of an FP8 cache's keys and values */
    uint32_t kv_least_exponents[2];
};

} // namespace st
