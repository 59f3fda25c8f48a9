/* The CPU's inner loops, built once for each instruction set from simd_loops.h.
 *
 * Each value is summed in one order, whatever is computed beside it. That is why results do not
 * depend on batching, chunking or threads. Rows of floats are read and written in whole vectors, so
 * they need room up to a multiple of ST_CPU_MAX_LANES; rows of 16-bit values need none. */
#pragma once

#include <stdbool.h>

#include "base/activation.h"
#include "base/kv_dtype.h"
#include "base/memory.h"
#include "base/weight.h"

enum {
    ST_CPU_MAX_LANES = 16,
    ST_CPU_STRIP = 32,    /* outputs of a matrix that lie together */
    ST_CPU_KEY_TILE = 64, /* tokens that attention takes at a time */
};

/* Between rows of floats. The spare vector also keeps a tile's rows out of each other's cache sets.
 */
static inline size_t st_cpu_row_stride(uint32_t width) {
    return ST_ROUND_UP((size_t)width, ST_CPU_STRIP) + ST_CPU_MAX_LANES;
}

/* What turns a quantised matrix's codes into weights. */
typedef struct {
    st_weight_format format;
    uint32_t group_columns, groups; /* of each output */
    st_dtype scale_type;
    void *scales;    /* panels of [groups][2 * lanes] */
    uint16_t *zeros; /* likewise, or NULL when all are 8 */
    float *factors;  /* for each output: its global scale × st_cpu_code_factor */
} st_cpu_codes;

/* The columns that one 16-bit element of a panel holds. */
static inline uint32_t st_cpu_codes_per_element(st_weight_format format) {
    return format == ST_WEIGHT_PLAIN ? 1 : format == ST_WEIGHT_FP8 ? 2 : 4;
}

/* A code's value over that of the fp16 number which the loops make of its bits. */
static inline float st_cpu_code_factor(st_weight_format format) {
    return format == ST_WEIGHT_FP8 ? 0x1p8F : format == ST_WEIGHT_FP4 ? 0x1p14F : 0x1p24F;
}

/* out[rows][strips * ST_CPU_STRIP] = biases + in[rows][depth] · weightsᵀ */
typedef struct {
    float *out;
    const float *in, *biases;
    const uint16_t *weights; /* panels of [depth][2 * lanes], as st_cpu_panel_place orders them */
    size_t out_stride, in_stride;
    uint32_t rows, depth, strips;
    const st_cpu_codes *codes; /* of a quantised matrix */
    size_t first_output;       /* where `weights` begin in it */
} st_cpu_product;

/* One query's softmax over the keys so far. */
typedef struct {
    const float *query; /* scaled */
    float *sums;        /* of values, weighted by exp(score - highest) */
    float highest, total;
    float weights[ST_CPU_KEY_TILE], fade; /* of the tile in hand, and of the sums before it */
} st_cpu_softmax;

typedef void st_cpu_tile_fn(st_cpu_softmax *softmax, const float *tile, uint32_t count,
                            uint32_t width);

/* One token's turn in one value head of a gated delta net. Rows are `width` floats, in whole
 * vectors.
 */
typedef struct {
    float *matrix; /* [key_dim][width] */
    float *out;
    const float *query, *key, *value;
    float decay, strength;
    uint32_t key_dim, width;
} st_cpu_delta;

typedef struct {
    const char *name;
    uint32_t lanes;
    bool (*supported)(void);

    /* `from` is [rows][width]. The last vector of each row of `to` is filled with zeros. */
    void (*widen)(st_dtype dtype, float *to, size_t to_stride, const uint16_t *from, uint32_t rows,
                  uint32_t width);
    /* The same for rows of an FP8 cache, whose `exponents` are two bytes apart. */
    void (*widen_kv)(float *to, size_t to_stride, const uint8_t *codes, const uint8_t *exponents,
                     float factor, uint32_t rows, uint32_t width);
    void (*narrow)(st_dtype dtype, uint16_t *to, const float *from, uint32_t width);
    /* x += sums */
    void (*add)(st_dtype dtype, uint16_t *x, const float *sums, uint32_t width);
    /* out = silu(gate) * up */
    void (*gate)(st_dtype dtype, uint16_t *out, const float *gate, const float *up, uint32_t width);
    void (*activate)(st_dtype dtype, uint16_t *out, const float *sums, st_activation activation,
                     uint32_t width);
    /* The RMS norm of a row from `widen`. */
    void (*normalize)(float *row, const float *gain, float epsilon, uint32_t width);
    void (*multiply)(st_dtype dtype, const st_cpu_product *product);
    void (*multiply_quantized)(const st_cpu_product *product);
    /* An expert's gate: row[width] = gate(row, up). */
    void (*gate_in_place)(st_gate gate, float *row, const float *up, uint32_t width);
    /* sums += weight * row */
    void (*add_weighted)(float *sums, const float *row, float weight, uint32_t width);
    /* These two take in the first `count` of a tile's keys, and then of its values. Each is
     * [count][width], in whole vectors. Rows up to a multiple of the lanes are read, and may hold
     * anything. */
    st_cpu_tile_fn *take_keys, *take_values;
    /* out = silu(the sum over the taps of weights × inputs). Taps are `stride` apart in both. The
     * last vector of `out` is filled with zeros. */
    void (*convolve)(st_dtype dtype, float *out, const uint16_t *inputs, const float *weights,
                     size_t stride, uint32_t taps, uint32_t width);
    void (*delta_rule)(const st_cpu_delta *turn);
    /* x *= sigmoid(gates) */
    void (*gate_by_sigmoid)(float *x, const float *gates, uint32_t width);
    /* x = cap × tanh(x / cap). It touches no more than `width` values. */
    void (*cap)(float *x, float cap, uint32_t width);
} st_cpu_simd;

/* Where a panel keeps an output among its 2 * lanes. In bf16 the two vectors are interleaved, so
 * that a shift widens one and a mask the other. */
static inline uint32_t st_cpu_panel_place(st_dtype dtype, uint32_t lanes, uint32_t output) {
    return dtype == ST_DTYPE_BF16 ? output % lanes * 2 + output / lanes : output;
}

extern const st_cpu_simd st_cpu_plain;
#ifdef __x86_64__
extern const st_cpu_simd st_cpu_avx2, st_cpu_avx512;
#endif
