/* Random weights, batches and KV pools, set up alike on each of a rig's devices. */
#pragma once

#include "tests/kernels/rig.h"

/* How a weight is quantised. No `group_columns` means a whole row. */
typedef struct {
    st_weight_format format;
    uint32_t group_rows, group_columns;
    st_scale_type scale_type;
    bool zeros, shuffled;
} weight_form;

#define FORM(kind, rows, columns, type, ...)                                                       \
    {                                                                                              \
        .format = ST_WEIGHT_##kind, .group_rows = (rows), .group_columns = (columns),              \
        .scale_type = ST_SCALE_##type, __VA_ARGS__                                                 \
    }

/* Whether the GPU under test rounds so many rows to FP8 before it multiplies them. */
bool may_use_fp8_cores(const rig *r, weight_form form, uint32_t rows);

typedef ST_VECTOR(void *) allocations;

void allocations_free(allocations *memory);

/* `source` in that form. A dummy is left for the back end to quantise. Otherwise neighbouring
 * groups get scales that differ widely, so that a kernel cannot pass with the wrong one. */
st_weight weight_in_form(rig *r, weight_form form, st_tensor source, allocations *memory);

/* A model's widths, and how its checkpoint has its weights. */
typedef struct {
    uint32_t hidden, intermediate, vocabulary, heads, kv_heads, head_dim, block_tokens;
    enum { NATIVE, OTHER_16_BITS, FP32, DUMMY } source;
    bool biased, tied;
    bool layer_norms; /* which have biases if the layers have */
    bool head_norms;
    st_activation activation; /* of UP */
    uint32_t window;
    uint32_t rotated_dims; /* 0: the whole head */
    float scale;           /* of scores; 0: head_dim^-1/2 */
    bool sinks;
    st_kv_dtype kv_dtype;
    float kv_scales[2];
    st_experts_shape experts;
    weight_form form;
    bool value_norm;
    bool wider_step; /* the step has room for more and wider KV heads than these */
    bool skips_first, viewed;
    st_matrix *const *only_reader; /* on each device; or NULL */
} geometry;

typedef enum {
    QKV,
    ATTENTION_OUT,
    GATE_UP,
    DOWN,
    HEAD,
    UP,
    NORM,
    POSITIONS,
    LAYER_KINDS
} layer_kind;

enum { POSITION_ROWS = 700, FIRST_POSITION = 2 };

/* With FP8 weights a GPU may round its inputs to FP8 too. Their norms have these gains, so that a
 * test can choose inputs which that rounding leaves as they are. */
static inline float exact_gain(size_t column) {
    return column % 3 ? (float)(column % 3) : 0.5F;
}

static inline bool is_normed(layer_kind kind) {
    return kind != ATTENTION_OUT && kind != DOWN && kind != POSITIONS;
}

/* Scaled so that inputs of RMS 1 give products of RMS 1. */
typedef struct {
    st_matrix *on[MAX_DEVICES];
    uint32_t inputs, outputs;
} weights;

uint64_t weights_count(const geometry *model, layer_kind kind);
weights weights_create(rig *r, const geometry *model, layer_kind kind);
void weights_free(const rig *r, weights *matrix);

/* Sequences that have from `cached` to `cached + spread` tokens cached. */
typedef struct {
    uint32_t count, cached, rows, spread;
} sequence_group;

/* Its sequences have random tokens and shuffled blocks, with a few blocks to spare. */
typedef struct {
    st_batch_sequence *sequences;
    uint32_t count, rows, longest, blocks;
    uint64_t scores; /* pairs of a query and a key that it sees */
    int32_t *tokens;
    uint32_t *tables;
} batch;

/* The groups end with an empty one. Block ids start at `first_block`. */
batch batch_create(rig *r, const geometry *model, const sequence_group *groups,
                   uint32_t first_block);
void batch_free(batch *work);

typedef struct {
    st_step *on[MAX_DEVICES];
    st_step_spec spec;
    st_attention_spec attention; /* of POOL_LAYER, without sinks */
    st_step_shape padded;        /* the most that any device asked for */
} steps;

/* Has room for the batch and a few rows more, and has it loaded. */
steps steps_create(const rig *r, const geometry *model, const batch *work);
void steps_load(const rig *r, steps *step, const st_batch_sequence *sequences, uint32_t count);
void steps_free(const rig *r, steps *step);

/* [max_rows][width], of which an operation on `rows` rows may write `padded`. */
mirror rows_create(rig *r, const char *name, st_dtype dtype, const steps *step, size_t width,
                   size_t rows, size_t padded);

enum { POOL_LAYERS = 2, POOL_LAYER = POOL_LAYERS - 1 };

/* With a `first_block`, the mirror holds only what follows it in the last layer. */
typedef struct {
    mirror memory;
    st_kv_cache layout;
    size_t skipped; /* bytes */
} kv_pool;

kv_pool pool_create(rig *r, const geometry *model, const batch *work, uint32_t first_block);
st_kv_cache pool_on(const kv_pool *pool, uint32_t device);

/* A `first_block` that lies past 2^31 elements. Skips the test where memory is short. */
uint32_t pool_far_block(const rig *r, const geometry *model);
