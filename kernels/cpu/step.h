/* The CPU's copy of a batch, the scratch memory of its operations, and those that only move rows.
 */
#pragma once

#include "kernels/cpu/device.h"

enum {
    ST_CPU_ROW_BLOCK = 192,  /* rows that a projection takes at a time; whole tiles of any set */
    ST_CPU_QUERY_BLOCK = 96, /* the most queries that share one reading of the keys */
};

typedef struct {
    uint32_t first_row, rows, outputs, cached;
    uint32_t first_block, lane_stride; /* in the step's `blocks` */
    uint32_t snapshot_at, tentative;   /* of its recurrent state; the first is 0 for no snapshot */
    st_pending_drafts drafts;
} st_cpu_sequence;

/* The lists of a state's pages, which follow the sequence's lanes in the step's `blocks`. */
typedef enum {
    ST_CPU_STATE_FROM,
    ST_CPU_STATE_TO,
    ST_CPU_STATE_SNAPSHOT,
    ST_CPU_STATE_LISTS
} st_cpu_state_list;

typedef struct {
    int32_t token; /* below 0: the token last sampled for slot -1 - token */
    uint32_t sequence;
} st_cpu_row;

typedef struct {
    st_cpu_device *device;
    st_step_spec spec;
    st_step_shape queued_shape; /* of the last batch queued; all below belongs to the commands */

    st_step_shape shape;
    uint32_t sequence_count;
    st_cpu_sequence *sequences;
    st_cpu_row *rows;
    uint32_t *blocks;
    float *rotations; /* [rows][ST_MAX_ROPES][head_dim]: the cosines, then the sines */

    float *inputs, *sums; /* [ST_CPU_ROW_BLOCK][stride], on either side of a product */
    size_t input_stride, sum_stride;
    struct st_cpu_routing *routing; /* NULL in a model that has no experts */

    float *attention;        /* [threads][ST_CPU_KEY_TILE + 2 * ST_CPU_QUERY_BLOCK][head width] */
    uint32_t *attention_end; /* for each sequence, the tasks up to and with its own */
    float *recurrent;        /* [threads][st_cpu_recurrent_scratch] */
} st_cpu_step;

static inline st_cpu_step *st_cpu_step_of(st_step *step) {
    return (st_cpu_step *)step;
}

static inline float *st_cpu_step_rotation(const st_cpu_step *step, size_t row, uint32_t rope) {
    return step->rotations + (row * ST_MAX_ROPES + rope) * step->spec.head_dim;
}

/* A head's size, in whole vectors. */
static inline uint32_t st_cpu_head_width(const st_cpu_step *step, uint32_t head_dim) {
    return ST_ROUND_UP(head_dim, step->device->simd->lanes);
}

static inline const uint32_t *st_cpu_step_state(const st_cpu_step *step,
                                                const st_cpu_sequence *sequence,
                                                st_cpu_state_list list) {
    return step->blocks + sequence->first_block + (size_t)step->spec.lanes * sequence->lane_stride +
           (size_t)list * step->spec.state_pages;
}

st_step *st_cpu_step_create(st_device *device, const st_step_spec *spec, st_error *error);
void st_cpu_step_free(st_step *handle);
st_step_shape st_cpu_step_load(st_step *handle, const st_batch_sequence *sequences, uint32_t count);
void st_cpu_step_record(st_step *step, st_forward_fn *forward, void *context);
void st_cpu_step_run(st_step *step, st_forward_fn *forward, void *context);

void st_cpu_embed(st_step *step, void *x, const st_matrix *table, float scale,
                  const st_sampler *sampler);
void st_cpu_add_positions(st_step *step, void *x, const st_matrix *table, uint32_t first);
void st_cpu_gather_outputs(st_step *step, void *out, const void *in, uint32_t width);
