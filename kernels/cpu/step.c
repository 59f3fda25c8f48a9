#include "kernels/cpu/step.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/cpu/experts.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/recurrent.h"
#include "kernels/cpu/sampler.h"

static float *zeroed_floats(size_t count, st_error *error) {
    float *values = st_cpu_host_alloc(count * sizeof *values, error);
    return values ? memset(values, 0, count * sizeof *values) : NULL;
}

static bool allocate_scratch(st_cpu_step *step, st_error *error) {
    const st_step_spec *spec = &step->spec;
    uint32_t queries = spec->heads * spec->head_dim, keys = spec->kv_heads * spec->head_dim;
    uint32_t widest_in = ST_MAX(spec->intermediate, queries);
    uint32_t widest_out = ST_MAX(2 * spec->intermediate, queries + 2 * keys);
    widest_in = ST_MAX(widest_in, spec->recurrent.value_heads * spec->recurrent.value_dim);
    widest_out = ST_MAX(widest_out, st_recurrent_projected_width(spec->recurrent));
    step->input_stride = st_cpu_row_stride(ST_MAX(spec->hidden, widest_in));
    step->sum_stride = st_cpu_row_stride(ST_MAX(spec->hidden, widest_out));
    size_t rows = ST_MIN(spec->max_rows, ST_CPU_ROW_BLOCK);
    size_t heads = (size_t)step->device->threads * (ST_CPU_KEY_TILE + 2 * ST_CPU_QUERY_BLOCK);
    step->inputs = zeroed_floats(rows * step->input_stride, error);
    step->sums = zeroed_floats(rows * step->sum_stride, error);
    step->attention = zeroed_floats(heads * st_cpu_head_width(step, spec->head_dim), error);
    if (spec->recurrent.key_heads > 0)
        step->recurrent =
            zeroed_floats(step->device->threads * st_cpu_recurrent_scratch(spec->recurrent), error);
    return step->inputs && step->sums && step->attention &&
           (step->recurrent || spec->recurrent.key_heads == 0);
}

st_step *st_cpu_step_create(st_device *device, const st_step_spec *spec, st_error *error) {
    if (spec->head_dim == 0 || spec->head_dim % 2 != 0) {
        st_error_set(error, "head_dim is %u, but rotary positions need an even number",
                     spec->head_dim);
        return NULL;
    }
    if (spec->kv_heads == 0 || spec->heads % spec->kv_heads != 0) {
        st_error_set(error, "%u query heads cannot be divided evenly among %u KV heads",
                     spec->heads, spec->kv_heads);
        return NULL;
    }
    st_cpu_step *step = st_alloc(1, sizeof *step);
    step->device = st_cpu_device_of(device);
    step->spec = *spec;
    for (st_rope_spec *rope = step->spec.ropes; rope < step->spec.ropes + ST_MAX_ROPES; rope++) {
        ST_ASSERT(rope->dims % 2 == 0 && rope->dims <= spec->head_dim);
        rope->frequencies =
            rope->dims ? st_copy(rope->frequencies, rope->dims / 2, sizeof(float)) : NULL;
    }
    step->spec.lanes = ST_MAX(spec->lanes, 1);
    size_t table = (size_t)step->spec.lanes * ST_CEIL_DIV(spec->max_context, spec->block_tokens) +
                   (size_t)ST_CPU_STATE_LISTS * spec->state_pages;
    step->sequences = st_alloc(spec->max_sequences, sizeof *step->sequences);
    step->rows = st_alloc(spec->max_rows, sizeof *step->rows);
    step->blocks = st_alloc(spec->max_sequences * table, sizeof *step->blocks);
    step->rotations =
        st_alloc((size_t)spec->max_rows * ST_MAX_ROPES * spec->head_dim, sizeof(float));
    step->attention_end = st_alloc(spec->max_sequences, sizeof *step->attention_end);
    step->routing = st_cpu_routing_create(spec);
    if (allocate_scratch(step, error))
        return (st_step *)step;
    st_cpu_step_free((st_step *)step);
    return NULL;
}

void st_cpu_step_free(st_step *handle) {
    st_cpu_step *step = st_cpu_step_of(handle);
    if (!step)
        return;
    st_cpu_queue_drain(step->device->queue);
    free(step->sequences);
    free(step->rows);
    free(step->blocks);
    for (uint32_t i = 0; i < ST_MAX_ROPES; i++)
        free((void *)step->spec.ropes[i].frequencies);
    free(step->rotations);
    free(step->inputs);
    free(step->sums);
    st_cpu_routing_free(step->routing);
    free(step->attention);
    free(step->attention_end);
    free(step->recurrent);
    free(step);
}

/* The sequences are followed by the rows, and those by the blocks. */
typedef struct {
    st_cpu_step *step;
    st_step_shape shape;
    uint32_t sequence_count, block_count;
    st_cpu_sequence sequences[];
} load_command;

static uint32_t position_of(const st_cpu_step *step, uint32_t row) {
    const st_cpu_sequence *sequence = &step->sequences[step->rows[row].sequence];
    return sequence->cached + row - sequence->first_row;
}

static void compute_rotation(const void *job, uint32_t row, uint32_t thread) {
    (void)thread;
    const st_cpu_step *step = job;
    float position = (float)position_of(step, row);
    for (uint32_t table = 0; table < ST_MAX_ROPES; table++) {
        const st_rope_spec *rope = &step->spec.ropes[table];
        float *rotation = st_cpu_step_rotation(step, row, table);
        for (uint32_t i = 0, half = rope->dims / 2; i < half; i++) {
            float angle = position * rope->frequencies[i];
            rotation[i] = cosf(angle) * rope->magnitude;
            rotation[half + i] = sinf(angle) * rope->magnitude;
        }
    }
}

static void place_drafts(st_cpu_step *step, const st_cpu_sequence *sequence) {
    st_pending_drafts drafts = sequence->drafts;
    for (size_t i = 1; drafts.tokens && i < sequence->rows; i++)
        step->rows[sequence->first_row + i].token =
            st_draft_token(drafts.tokens[(i - 1) * drafts.stride], step->spec.vocabulary);
}

static void run_load(const void *arguments) {
    const load_command *load = arguments;
    st_cpu_step *step = load->step;
    const st_cpu_row *rows = (const void *)(load->sequences + load->sequence_count);
    step->shape = load->shape;
    step->sequence_count = load->sequence_count;
    memcpy(step->sequences, load->sequences, load->sequence_count * sizeof *step->sequences);
    memcpy(step->rows, rows, load->shape.rows * sizeof *rows);
    memcpy(step->blocks, rows + load->shape.rows, load->block_count * sizeof *step->blocks);
    for (uint32_t i = 0; i < step->sequence_count; i++)
        place_drafts(step, &step->sequences[i]);
    st_cpu_pool_run(step->device->pool, compute_rotation, step, step->shape.rows);
}

static uint32_t blocks_of(const st_cpu_step *step, const st_batch_sequence *sequence) {
    return ST_CEIL_DIV(sequence->cached + sequence->rows, step->spec.block_tokens);
}

static void write_state(const st_cpu_step *step, uint32_t *lists,
                        const st_batch_sequence *sequence) {
    const st_batch_state *state = &sequence->state;
    const uint32_t *const pages[ST_CPU_STATE_LISTS] = {sequence->cached ? state->from : NULL,
                                                       state->to, state->snapshot};
    size_t count = step->spec.state_pages;
    ST_ASSERT(state->to && (state->from || sequence->cached == 0));
    ST_ASSERT(state->tentative <= ST_MIN(sequence->rows, ST_MOST_TENTATIVE_ROWS));
    ST_ASSERT(!state->snapshot || (state->snapshot_at > sequence->cached &&
                                   state->snapshot_at <= sequence->cached + sequence->rows));
    for (size_t i = 0; i < ST_CPU_STATE_LISTS; i++)
        if (pages[i])
            memcpy(lists + i * count, pages[i], count * sizeof *lists);
}

static void write_batch(load_command *load, const st_batch_sequence *sequences) {
    st_cpu_row *rows = (void *)(load->sequences + load->sequence_count);
    uint32_t *blocks = (void *)(rows + load->shape.rows);
    uint32_t row = 0, block = 0;
    for (uint32_t i = 0; i < load->sequence_count; i++) {
        const st_batch_sequence *from = &sequences[i];
        uint32_t count = blocks_of(load->step, from);
        load->sequences[i] = (st_cpu_sequence){row,
                                               from->rows,
                                               from->outputs,
                                               from->cached,
                                               block,
                                               count,
                                               from->state.snapshot ? from->state.snapshot_at : 0,
                                               from->state.tentative,
                                               from->drafts};
        for (uint32_t j = 0; j < from->rows; j++)
            rows[row++] =
                (st_cpu_row){from->tokens ? from->tokens[j] : -1 - (int32_t)from->slot, i};
        for (size_t lane = 0; lane < load->step->spec.lanes; lane++, block += count)
            memcpy(blocks + block, from->blocks + lane * from->lane_stride, count * sizeof *blocks);
        if (load->step->spec.state_pages > 0)
            write_state(load->step, blocks + block, from);
        block += ST_CPU_STATE_LISTS * load->step->spec.state_pages;
    }
}

st_step_shape st_cpu_step_load(st_step *handle, const st_batch_sequence *sequences,
                               uint32_t count) {
    st_cpu_step *step = st_cpu_step_of(handle);
    st_step_shape shape = {0};
    uint32_t blocks = 0;
    for (uint32_t i = 0; i < count; i++) {
        const st_batch_sequence *sequence = &sequences[i];
        ST_ASSERT(sequence->rows == 1 || (sequence->rows > 1 && sequence->tokens));
        ST_ASSERT(sequence->outputs <= sequence->rows);
        ST_ASSERT(sequence->cached + sequence->rows <= step->spec.max_context);
        shape.rows += sequence->rows;
        shape.outputs += sequence->outputs;
        blocks += blocks_of(step, sequence) * step->spec.lanes +
                  ST_CPU_STATE_LISTS * step->spec.state_pages;
    }
    ST_ASSERT(count <= step->spec.max_sequences && shape.rows <= step->spec.max_rows);
    ST_ASSERT(shape.outputs <= step->spec.max_outputs);

    size_t bytes = sizeof(load_command) + count * sizeof(st_cpu_sequence) +
                   shape.rows * sizeof(st_cpu_row) + blocks * sizeof(uint32_t);
    load_command *load = st_cpu_queue_begin(step->device->queue, run_load, bytes);
    *load = (load_command){step, shape, count, blocks};
    write_batch(load, sequences);
    st_cpu_queue_commit(step->device->queue);
    step->queued_shape = shape;
    return shape;
}

/* Queueing a command costs too little for a recording to save anything. */
void st_cpu_step_record(st_step *step, st_forward_fn *forward, void *context) {
    (void)step;
    (void)forward;
    (void)context;
}

void st_cpu_step_run(st_step *step, st_forward_fn *forward, void *context) {
    forward(context, st_cpu_step_of(step)->queued_shape);
}

typedef struct {
    const st_cpu_step *step;
    uint16_t *x;
    const st_cpu_matrix *table;
    float scale;
    const st_sampler *sampler;
} embed_command;

static void embed_row(const void *job, uint32_t row, uint32_t thread) {
    (void)thread;
    const embed_command *embed = job;
    int32_t token = embed->step->rows[row].token;
    if (token < 0)
        token = st_cpu_sampler_last_token(embed->sampler, (uint32_t)(-1 - token));
    st_cpu_matrix_read(embed->table, embed->x + (size_t)row * embed->table->depth, (uint32_t)token,
                       embed->scale);
}

static void run_embed(const void *arguments) {
    const st_cpu_step *step = ((const embed_command *)arguments)->step;
    st_cpu_pool_run(step->device->pool, embed_row, arguments, step->shape.rows);
}

void st_cpu_embed(st_step *step, void *x, const st_matrix *table, float scale,
                  const st_sampler *sampler) {
    embed_command embed = {st_cpu_step_of(step), x, st_cpu_matrix_of(table), scale, sampler};
    st_cpu_queue_push(embed.step->device->queue, run_embed, &embed, sizeof embed);
}

typedef struct {
    const st_cpu_step *step;
    uint16_t *x;
    const st_cpu_matrix *table;
    uint32_t first;
} positions_command;

static void add_position(const void *job, uint32_t row, uint32_t thread) {
    (void)thread;
    const positions_command *add = job;
    st_cpu_matrix_add(add->table, add->x + (size_t)row * add->table->depth,
                      add->first + position_of(add->step, row));
}

static void run_positions(const void *arguments) {
    const st_cpu_step *step = ((const positions_command *)arguments)->step;
    st_cpu_pool_run(step->device->pool, add_position, arguments, step->shape.rows);
}

void st_cpu_add_positions(st_step *step, void *x, const st_matrix *table, uint32_t first) {
    positions_command add = {st_cpu_step_of(step), x, st_cpu_matrix_of(table), first};
    st_cpu_queue_push(add.step->device->queue, run_positions, &add, sizeof add);
}

typedef struct {
    const st_cpu_step *step;
    uint16_t *out;
    const uint16_t *in;
    size_t width;
} gather_command;

static void run_gather(const void *arguments) {
    const gather_command *gather = arguments;
    uint16_t *out = gather->out;
    for (uint32_t i = 0; i < gather->step->sequence_count; i++) {
        const st_cpu_sequence *sequence = &gather->step->sequences[i];
        size_t first = sequence->first_row + sequence->rows - sequence->outputs;
        size_t count = sequence->outputs * gather->width;
        memmove(out, gather->in + first * gather->width, count * sizeof *out);
        out += count;
    }
}

void st_cpu_gather_outputs(st_step *step, void *out, const void *in, uint32_t width) {
    gather_command gather = {st_cpu_step_of(step), out, in, width};
    st_cpu_queue_push(gather.step->device->queue, run_gather, &gather, sizeof gather);
}
