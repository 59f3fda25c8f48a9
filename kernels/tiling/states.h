/* A batch as a GPU's recurrent layers read it. Its sequences come before the arrays of batch.h,
 * where a graph can hold their place. Its lists of pages and chunks come after those arrays.
 *
 * A sequence's *tokens* are counted from its first row. The tentative rows that its state has
 * stored come just before that row, so they are negative. */
#pragma once

#include "base/memory.h"
#include "kernels/kernels.h"

enum {
    ST_STEPPED_ROWS = ST_MOST_TENTATIVE_ROWS, /* a sequence with more is cut into chunks */
    ST_STEP_TOKENS = ST_MOST_TENTATIVE_ROWS + ST_STEPPED_ROWS, /* stored ones, and new ones */
    ST_CHUNK_TOKENS = 32,
};

typedef struct __attribute__((aligned(16))) {
    uint32_t first_row, rows; /* no rows: padding */
    uint32_t cached;
    int32_t settled_rows;        /* the others are tentative */
    int32_t snapshot_rows;       /* the rows before the snapshot, or 0 for none */
    uint32_t from, to, snapshot; /* lists of pages, in words from the first sequence */
    uint32_t first_slot;         /* of token 0 in the chunks' scratch memory */
} st_state_sequence;

typedef struct {
    uint32_t sequence;
    int32_t first_token;
} st_state_chunk;

/* Only the device knows how many rows a state has stored, so chunks leave room for the most. */
ST_HOST_DEVICE int32_t st_first_chunk_token(const st_state_sequence *sequence) {
    return sequence->cached > 0 ? -ST_MOST_TENTATIVE_ROWS : 0;
}

/* A chunk ends early wherever a state is written. Past the last row, chunks are empty. */
ST_HOST_DEVICE int32_t st_chunk_end(const st_state_sequence *sequence, int32_t first_token) {
    int32_t end = ST_MIN(first_token + ST_CHUNK_TOKENS, (int32_t)sequence->rows);
    if (first_token < sequence->settled_rows)
        end = ST_MIN(end, sequence->settled_rows);
    if (sequence->snapshot_rows > 0 && first_token < sequence->snapshot_rows)
        end = ST_MIN(end, sequence->snapshot_rows);
    return end;
}

/* The sequences that go a token at a time are first, then the chunked ones, then padding. */
typedef struct {
    uint32_t stepped, chunked;
    uint32_t chunk_count, chunks; /* the second is their place, in words from the first sequence */
} st_gpu_states;

/* Whether none of the sequences needs chunks, which a graph does not have. */
bool st_gpu_states_all_step(const st_step_spec *spec, const st_batch_sequence *sequences,
                            uint32_t count);

/* How many sequences, padding included, lie before a batch of this many rows. None do, in a model
 * without recurrent layers. */
uint32_t st_gpu_states_count(const st_step_spec *spec, uint32_t rows);

/* The most that a batch within `spec` takes: of bytes, and of slots in the chunks' scratch memory.
 */
size_t st_gpu_states_capacity(const st_step_spec *spec);
uint32_t st_gpu_states_most_slots(const st_step_spec *spec);

/* Writes the sequences at `memory`, and their lists from `*bytes` on, which it advances. */
st_gpu_states st_gpu_states_write(char *memory, size_t *bytes, const st_step_spec *spec,
                                  uint32_t rows, const st_batch_sequence *sequences,
                                  uint32_t count);
