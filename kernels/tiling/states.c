#include "kernels/tiling/states.h"

#include <string.h>

static bool has_states(const st_step_spec *spec) {
    return spec->recurrent.key_heads > 0;
}

bool st_gpu_states_all_step(const st_step_spec *spec, const st_batch_sequence *sequences,
                            uint32_t count) {
    for (uint32_t i = 0; i < count && has_states(spec); i++)
        if (sequences[i].rows > ST_STEPPED_ROWS)
            return false;
    return true;
}

uint32_t st_gpu_states_count(const st_step_spec *spec, uint32_t rows) {
    return has_states(spec) ? ST_MIN(rows, spec->max_sequences) : 0;
}

static uint32_t most_chunked(const st_step_spec *spec) {
    return st_gpu_states_count(spec, spec->max_rows / (ST_STEPPED_ROWS + 1));
}

uint32_t st_gpu_states_most_slots(const st_step_spec *spec) {
    return has_states(spec) ? spec->max_rows + most_chunked(spec) * ST_MOST_TENTATIVE_ROWS : 0;
}

/* A sequence has three lists of pages, and three chunks that may be short. */
size_t st_gpu_states_capacity(const st_step_spec *spec) {
    size_t each = sizeof(st_state_sequence) + 3 * sizeof(uint32_t) * spec->state_pages;
    size_t chunks = st_gpu_states_most_slots(spec) / ST_CHUNK_TOKENS + 3 * most_chunked(spec);
    return st_gpu_states_count(spec, spec->max_rows) * each + chunks * sizeof(st_state_chunk);
}

typedef struct {
    uint32_t *words, used;
} word_list;

static uint32_t append(word_list *list, const void *items, size_t bytes) {
    uint32_t place = list->used;
    memcpy(list->words + place, items, bytes);
    list->used += (uint32_t)(bytes / sizeof *list->words);
    return place;
}

static st_state_sequence describe(word_list *list, const st_step_spec *spec,
                                  const st_batch_sequence *sequence, uint32_t first_row) {
    const st_batch_state *state = &sequence->state;
    size_t bytes = spec->state_pages * sizeof *state->to;
    ST_ASSERT(state->tentative <= ST_MIN(sequence->rows, ST_MOST_TENTATIVE_ROWS));
    st_state_sequence described = {.first_row = first_row,
                                   .rows = sequence->rows,
                                   .cached = sequence->cached,
                                   .settled_rows = (int32_t)(sequence->rows - state->tentative)};
    described.from = described.to = append(list, state->to, bytes);
    if (sequence->cached > 0 && memcmp(state->from, state->to, bytes) != 0)
        described.from = append(list, state->from, bytes);
    if (state->snapshot) {
        ST_ASSERT(state->snapshot_at - sequence->cached - 1 < sequence->rows);
        described.snapshot_rows = (int32_t)(state->snapshot_at - sequence->cached);
        described.snapshot = append(list, state->snapshot, bytes);
    }
    return described;
}

static void write_chunks(st_gpu_states *states, word_list *list, st_state_sequence *sequences) {
    uint32_t slots = 0;
    states->chunks = list->used;
    for (uint32_t i = states->stepped; i < states->stepped + states->chunked; i++) {
        st_state_sequence *sequence = &sequences[i];
        sequence->first_slot = slots + ST_MOST_TENTATIVE_ROWS;
        slots = sequence->first_slot + sequence->rows;
        for (int32_t token = st_first_chunk_token(sequence); token < (int32_t)sequence->rows;
             token = st_chunk_end(sequence, token), states->chunk_count++)
            append(list, &(st_state_chunk){i, token}, sizeof(st_state_chunk));
    }
}

st_gpu_states st_gpu_states_write(char *memory, size_t *bytes, const st_step_spec *spec,
                                  uint32_t rows, const st_batch_sequence *sequences,
                                  uint32_t count) {
    st_gpu_states states = {0};
    if (!has_states(spec))
        return states;
    st_state_sequence *described = (st_state_sequence *)memory;
    word_list list = {(uint32_t *)memory, (uint32_t)(*bytes / sizeof(uint32_t))};
    memset(described, 0, st_gpu_states_count(spec, rows) * sizeof *described);
    for (uint32_t i = 0; i < count; i++)
        states.stepped += sequences[i].rows <= ST_STEPPED_ROWS;
    for (uint32_t i = 0, row = 0; i < count; row += sequences[i++].rows) {
        uint32_t place = sequences[i].rows <= ST_STEPPED_ROWS ? i - states.chunked
                                                              : states.stepped + states.chunked++;
        described[place] = describe(&list, spec, &sequences[i], row);
    }
    write_chunks(&states, &list, described);
    *bytes = list.used * sizeof(uint32_t);
    return states;
}
