/* The shared memory of the portable attention and recurrent kernels, which must fit on every
 * supported card. The kernels take their sizes from here, so that a test without a GPU can check
 * them. */
#pragma once

#include <stdbool.h>

#include "kernels/tiling/batch.h"
#include "kernels/tiling/states.h"

#ifdef __cplusplus
#define ST_CONSTANT_FN ST_HOST_DEVICE constexpr
#else
#define ST_CONSTANT_FN ST_HOST_DEVICE
#endif

enum {
    ST_DECODE_CHUNK = 16, /* the keys of a tile that one warp takes */
    ST_DECODE_WARPS = ST_DECODE_TILE / ST_DECODE_CHUNK,
    ST_MERGED_HEADS = 8, /* the warps' results are merged for this many heads at a time */
};

/* `architecture` is what the kernels were compiled for: 80 is sm_80. */
ST_CONSTANT_FN bool st_gpu_runs_heads(int architecture, int dim) {
    return dim == 64 || dim == 80 || dim == 96 || dim == 128 || (dim == 256 && architecture >= 80);
}

/* An odd number of 16-byte pieces, so that eight rows use every bank. */
ST_CONSTANT_FN int st_padded_row_bytes(st_kv_dtype kv, int dim) {
    return ((dim / (kv == ST_KV_FP8 ? 16 : 8) + 1) | 1) * 16;
}

/* Keys, values, and in FP8 their exponents. */
ST_CONSTANT_FN int st_stage_bytes(st_kv_dtype kv, int dim, int tokens) {
    return tokens * 2 * (st_padded_row_bytes(kv, dim) + (kv == ST_KV_FP8));
}

/* Before sm_80 copies are not asynchronous, so a second stage would gain nothing. */
ST_CONSTANT_FN int st_decode_stages(int architecture, st_kv_dtype kv, int dim) {
    int stages = dim <= 64 ? 4 : dim <= 128 ? 2 : 1;
    return architecture < 80 ? 1 : kv == ST_KV_FP8 && dim <= 128 ? 2 * stages : stages;
}

/* The floats of one head's partial result: the weighted values, the top score, the total weight. */
ST_CONSTANT_FN int st_partial_floats(int dim) {
    return dim + 4;
}

/* For the warps' partial results, with `group` query heads a KV head. */
ST_CONSTANT_FN int st_decode_scratch_bytes(int dim, int group) {
    return ST_DECODE_WARPS * ST_MIN(group, ST_MERGED_HEADS) * st_partial_floats(dim) * 4;
}

ST_CONSTANT_FN int st_decode_shared_bytes(int architecture, st_kv_dtype kv, int dim, int group) {
    return ST_DECODE_WARPS * st_decode_stages(architecture, kv, dim) *
               st_stage_bytes(kv, dim, ST_DECODE_CHUNK) +
           st_decode_scratch_bytes(dim, group);
}

ST_CONSTANT_FN int st_prefill_keys(int dim) {
    return dim <= 128 ? 64 : 32;
}

ST_CONSTANT_FN int st_prefill_stages(int architecture) {
    return architecture < 80 ? 1 : 2;
}

ST_CONSTANT_FN int st_prefill_shared_bytes(int architecture, st_kv_dtype kv, int dim) {
    return st_prefill_stages(architecture) * st_stage_bytes(kv, dim, st_prefill_keys(dim));
}

/* A head this wide does not fit a warp's registers, so its dimensions are divided into parts. */
enum {
    ST_WIDE_HEAD = 512,
    ST_WIDE_KEYS = 16, /* in a stage */
    ST_WIDE_STAGES = 2,
    ST_WIDE_PREFILL_PARTS = 2, /* decode has one for each warp */
    ST_WIDE_PREFILL_WARPS = 8,
};

ST_CONSTANT_FN bool st_gpu_runs_wide_heads(int architecture, int dim) {
    return dim == ST_WIDE_HEAD && architecture >= 80;
}

/* The stages, then two turns of each warp's scores for 16 rows. */
ST_CONSTANT_FN int st_wide_shared_bytes(st_kv_dtype kv, int parts, int warps) {
    return ST_WIDE_STAGES * parts * st_stage_bytes(kv, ST_WIDE_HEAD / parts, ST_WIDE_KEYS) +
           2 * warps * 16 * ST_WIDE_KEYS * 4;
}

enum {
    ST_RECURRENT_DIM = 128, /* of keys and of values */
    ST_RECURRENT_TAPS = 4,
    ST_RECURRENT_MOST_GROUP = 16, /* value heads of one key head */
    ST_SCAN_COLUMNS = 64, /* of a matrix, that one block takes through a sequence's chunks */
    ST_SCAN_STAGES = 3,
    ST_CHUNK_ROW_BYTES = 4 * ST_CHUNK_TOKENS + 16,
};

ST_CONSTANT_FN bool st_gpu_runs_recurrent(int architecture, st_recurrent_shape shape) {
    return architecture >= 80 && shape.key_dim == ST_RECURRENT_DIM &&
           shape.value_dim == ST_RECURRENT_DIM && shape.taps == ST_RECURRENT_TAPS &&
           shape.value_heads <= ST_RECURRENT_MOST_GROUP * shape.key_heads;
}

ST_CONSTANT_FN int st_scan_shared_bytes(void) {
    return ST_SCAN_STAGES * ST_CHUNK_TOKENS *
           (2 * st_padded_row_bytes(ST_KV_16_BITS, ST_RECURRENT_DIM) +
            st_padded_row_bytes(ST_KV_16_BITS, ST_SCAN_COLUMNS) + ST_CHUNK_ROW_BYTES);
}
