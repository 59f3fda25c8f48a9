/* The gated delta net of kernels/recurrent.h. The sequences that bring a few rows are *stepped* a
 * token at a time. The others are cut into chunks, which go through the tensor cores. */
#pragma once

#include "kernels/cuda/runtime/step.h"

extern "C" {
#include "kernels/tiling/shared_memory.h"
}

struct st_recurrent {
    float *convolution; /* [taps][channels], in the order of a projected row */
    float *rates;       /* for each value head; these give decays in base 2 */
    float *time_biases, *norm;
    float norm_epsilon;
};

namespace st {

/* What every kernel of a layer is given. */
struct Recurrence {
    uint16_t *out;
    const uint16_t *projected;
    const float *gates;
    st_kv_cache states;
    uint32_t place;
    st_recurrent_shape shape;
    st_recurrent layer;
    const st_state_sequence *sequences;
    st_gpu_states plan;
    /* The stepped sequences' scratch memory. The first is [sequences][vectors][tokens][dim]. */
    float *step_vectors;
    struct HeadStep *head_steps; /* [sequences][value heads] */
    /* The chunks' scratch memory. The first is [queries, keys, values][slots][dim]. */
    uint16_t *vectors;
    struct ChunkRow *chunk_rows; /* [value heads][slots] */
    uint32_t slots;
};

extern const st_recurrent_calls RECURRENT;

bool recurrent_supports(const Device *device, const st_step_spec &spec, st_error *error);
size_t recurrent_scratch_bytes(const st_step_spec &spec);

void prepare_steps(Device *device, const Recurrence &recurrence);
void step_tokens(Device *device, const Recurrence &recurrence);
void prepare_chunks(Device *device, const Recurrence &recurrence);
/* It leaves each head's qᵀS in `out`, for finish_chunks to norm and gate. */
void scan_chunks(Device *device, const Recurrence &recurrence);
void finish_chunks(Device *device, const Recurrence &recurrence);

struct __align__(8) Gates {
    float strength, log_decay; /* the second in base 2 */
};

/* One value head of a stepped sequence. Token t is at ST_MOST_TENTATIVE_ROWS + t. */
struct HeadStep {
    int32_t stored; /* the tokens before the first new one */
    uint32_t lags;  /* the matrix is not written */
    Gates gates[ST_STEP_TOKENS];
};

/* One token of a chunk, in one value head. With K and Q the chunk's keys and queries, V its values
 * and S the matrix before it:
 *
 *   D   = mixing · (V − from_start × K S)     what each token adds along its key
 *   out = from_start × Q S + reading · D
 *   S   = whole × S + Kᵀ (to_end × D) */
struct __align__(16) ChunkRow {
    uint16_t mixing[ST_CHUNK_TOKENS], reading[ST_CHUNK_TOKENS]; /* rows of lower triangles */
    float from_start, to_end, whole, unused; /* decays: to this token, after it, and both */
};

static_assert(sizeof(ChunkRow) == ST_CHUNK_ROW_BYTES);

} // namespace st
