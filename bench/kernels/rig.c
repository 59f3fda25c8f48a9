#include "bench/kernels/rig.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "bench/kernels/model.h"

enum { BLOCK_TOKENS = 64, MAX_ROWS = 16384, MAX_SEQUENCES = 1024, NOISE_BYTES = 64 << 20 };

enum { MOST_DRAFT_ROWS = 16 };

static void finish(rig *r) {
    need(r, r->kernels->finish(r->device, &r->error) ? r : NULL);
}

static void *random_memory(rig *r, size_t bytes) {
    char *memory = need(r, r->kernels->alloc(r->device, bytes, &r->error));
    for (size_t done = 0; done < bytes; done += r->noise_bytes)
        r->kernels->upload(r->device, memory + done, r->noise,
                           ST_MIN(bytes - done, r->noise_bytes));
    return memory;
}

/* Turns the noise into whole pairs of an FP8 cache, of about the same values. Gives their bytes. */
static size_t make_fp8_noise(rig *r, const st_kv_cache *cache) {
    size_t pair = st_kv_pair_bytes(cache), codes = 2 * (size_t)st_kv_tile_bytes(cache);
    uint8_t *bytes = (uint8_t *)r->noise;
    for (size_t i = 0; i < NOISE_BYTES; i++) {
        uint64_t bits = st_random_bits(0, i); /* Each binade is half as likely as the next. */
        int binade = 14 - __builtin_ctzll(bits >> 8 | 1 << 14);
        bytes[i] = i % pair < codes ? (uint8_t)((bits & 0x87) | binade << 3) : 127 - 7;
    }
    return NOISE_BYTES / pair * pair;
}

/* A page is in one piece, and holds as many bytes as a block does. */
static void create_states(rig *r, uint64_t bytes) {
    st_recurrent_shape shape = r->shape->recurrent;
    st_kv_cache *states = &r->states;
    *states =
        st_kv_cache_layout(ST_KV_16_BITS, 1, 1, states->layers, shape.key_heads, shape.value_dim);
    uint32_t rows = (uint32_t)(st_kv_block_bytes(r->caches) / st_kv_block_bytes(states));
    *states = st_kv_cache_layout(ST_KV_16_BITS, 1, rows, states->layers, shape.key_heads,
                                 shape.value_dim);
    states->block_stride = st_kv_block_bytes(states);
    states->blocks = (uint32_t)(bytes / states->block_stride);
    states->data = random_memory(r, states->blocks * states->block_stride);
    r->state_pages = ST_CEIL_DIV(st_recurrent_rows(shape), rows);
}

/* As large as a server's, so that blocks are as far apart. */
static void create_caches(rig *r) {
    uint64_t bytes = r->kernels->memory_info(r->device).free_bytes / 5 * 4;
    if (r->states.layers > 0) {
        create_states(r, bytes / 3 * 2);
        bytes /= 3;
    }
    uint32_t blocks =
        (uint32_t)(bytes / (st_kv_block_bytes(r->caches) + st_kv_block_bytes(r->caches + 1)));
    for (st_kv_cache *cache = r->caches; cache < r->caches + ST_COUNT(r->caches); cache++) {
        *cache = st_kv_cache_layout(cache->dtype, blocks, BLOCK_TOKENS, cache->layers,
                                    cache->kv_heads, cache->head_dim);
        if (cache->dtype == ST_KV_FP8)
            r->noise_bytes = make_fp8_noise(r, cache);
        cache->data = random_memory(r, blocks * st_kv_block_bytes(cache));
    }
}

static void create_activations(rig *r) {
    const rig_shape *s = r->shape;
    size_t column_bytes = (size_t)MAX_ROWS * sizeof(uint16_t);
    size_t widest =
        ST_MAX(s->heads * r->caches->head_dim, st_recurrent_projected_width(s->recurrent));
    r->x = random_memory(r, column_bytes * s->hidden);
    r->last = random_memory(r, column_bytes * s->hidden);
    r->queries = random_memory(r, column_bytes * widest);
    r->heads = random_memory(r, column_bytes * widest);
    r->gated = random_memory(r, column_bytes * s->intermediate);
    r->branch = random_memory(r, column_bytes * s->like_gemma * ST_MAX(s->hidden, s->intermediate));
    r->gates = random_memory(r, sizeof(float) * MAX_ROWS * 2 * s->recurrent.value_heads);
    r->logits = random_memory(r, sizeof(float) * MAX_SEQUENCES * s->vocabulary);
}

rig *rig_create(const rig_shape *shape, const st_weight *form, st_kv_dtype kv_dtype,
                bool portable) {
    rig *r = st_alloc(1, sizeof *r);
    r->shape = shape;
    r->device =
        need(r, st_cuda_open((st_cuda_options){shape->dtype, 0, portable, false}, &r->error));
    r->kernels = r->device->kernels;
    r->noise_bytes = NOISE_BYTES;
    r->noise = need(r, r->kernels->host_alloc(r->device, NOISE_BYTES, &r->error));
    for (size_t i = 0; i < NOISE_BYTES / sizeof *r->noise; i++)
        st_dtype_store(shape->dtype, r->noise, i, 1.7F * st_random_signed(0, i));
    r->caches[0] = r->caches[1] =
        st_kv_cache_layout(kv_dtype, 1, BLOCK_TOKENS, 0, shape->kv_heads, shape->head_dim);
    if (shape->full_kv_heads)
        r->caches[0] = st_kv_cache_layout(kv_dtype, 1, BLOCK_TOKENS, 0, shape->full_kv_heads,
                                          shape->full_head_dim);
    rig_create_weights(r, *form);
    create_activations(r);
    r->sampler =
        need(r, r->kernels->sampler_create(r->device, MAX_SEQUENCES, shape->vocabulary, &r->error));
    r->results =
        need(r, r->kernels->host_alloc(r->device, MAX_SEQUENCES * sizeof *r->results, &r->error));
    create_caches(r);
    return r;
}

void rig_free(rig *r) {
    r->kernels->close(r->device);
    free(r->layers);
    free(r);
}

typedef struct {
    st_batch_sequence sequences[MAX_SEQUENCES];
    st_sample_request draws[MAX_SEQUENCES];
    int32_t tokens[MAX_ROWS];
    uint32_t count, rows, outputs, longest;
    uint32_t *tables, *blocks, *pages; /* the last two are whole pools, shuffled */
} batch;

static uint32_t *shuffled(uint32_t count) {
    uint32_t *ids = st_alloc(count, sizeof *ids);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = (uint32_t)(st_random_bits(1, i) % (i + 1));
        ids[i] = ids[other];
        ids[other] = i;
    }
    return ids;
}

/* Drafts are all tentative, so that every run of the step finds their state at one position. */
static void give_states(rig *r, batch *b) {
    if (b->count * r->state_pages > r->states.blocks) {
        st_error_set(&r->error, "there is room for %u states", r->states.blocks / r->state_pages);
        need(r, NULL);
    }
    b->pages = shuffled(r->states.blocks);
    for (size_t i = 0; i < b->count; i++) {
        st_batch_sequence *q = &b->sequences[i];
        q->state.from = q->state.to = b->pages + i * r->state_pages;
        q->state.tentative = q->rows > 1 && q->rows <= ST_MOST_TENTATIVE_ROWS ? q->rows : 0;
    }
}

static batch *make_batch(rig *r, const rig_group *groups, uint32_t group_count) {
    batch *b = st_alloc(1, sizeof *b);
    b->blocks = shuffled(r->caches->blocks);
    for (uint32_t i = 0; i < MAX_ROWS; i++)
        b->tokens[i] = (int32_t)(st_random_bits(2, i) % r->shape->vocabulary);
    st_sampling sampling = {.top_p = 0.95F, .repetition_penalty = 1, .logprobs = -1};
    sampling.temperature = r->stages & STAGE_TOP_P ? 0.8F : 0;
    size_t table_blocks = 0;
    for (const rig_group *group = groups; group < groups + group_count; group++)
        table_blocks +=
            (size_t)ST_MIN(group->count, MAX_SEQUENCES) * ST_CEIL_DIV(group->length, BLOCK_TOKENS);
    uint32_t *table = b->tables = st_alloc(table_blocks, sizeof *table), used = 0;
    for (const rig_group *group = groups; group < groups + group_count; group++) {
        for (uint32_t i = 0; i < group->count; i++, b->count++, b->rows += group->rows) {
            uint32_t blocks = ST_CEIL_DIV(group->length, BLOCK_TOKENS);
            uint32_t outputs = group->rows <= MOST_DRAFT_ROWS ? group->rows : 1;
            b->outputs += outputs;
            uint32_t shared = i > 0 ? group->shared / BLOCK_TOKENS : 0;
            if (b->outputs > MAX_SEQUENCES || b->rows + group->rows > MAX_ROWS ||
                used + blocks - shared > r->caches->blocks) {
                st_error_set(&r->error, "a batch has at most %d sequences, %d rows and %u blocks",
                             MAX_SEQUENCES, MAX_ROWS, r->caches->blocks);
                need(r, NULL);
            }
            for (uint32_t j = 0; j < blocks; j++)
                table[j] = j < shared ? (table - blocks)[j] : b->blocks[used++];
            b->sequences[b->count] =
                (st_batch_sequence){group->length - group->rows, group->rows, outputs,
                                    b->tokens + b->rows,         b->count,    .blocks = table};
            b->draws[b->count] = (st_sample_request){
                .sampling = sampling, .slot = b->count, .position = group->length};
            r->kernels->sampler_reset(r->sampler, b->count, &(st_sampler_history){0});
            table += blocks;
        }
        b->longest = ST_MAX(b->longest, group->length);
    }
    give_states(r, b);
    return b;
}

/* A state's cost depends on the steps before. So with states, a decoding sequence goes round the
 * positions of its last block. */
static void advance_states(batch *b) {
    for (uint32_t i = 0; i < b->count; i++) {
        st_batch_sequence *q = &b->sequences[i];
        if (q->rows == 1 && ++q->cached == b->draws[i].position)
            q->cached = (q->cached - 1) / BLOCK_TOKENS * BLOCK_TOKENS;
    }
}

static double run_steps_ms(rig *r, batch *b, uint32_t steps) {
    finish(r);
    double start = st_clock_monotonic_s();
    for (uint32_t i = 0; i < steps; i++) {
        if (r->shape->recurrent.key_heads > 0)
            advance_states(b);
        r->kernels->step_load(r->step, b->sequences, b->count);
        r->kernels->step_run(r->step, rig_forward, r);
        if (r->stages & (STAGE_SAMPLE | STAGE_TOP_P))
            r->kernels->sample(r->sampler, r->results, r->logits, b->draws, b->count);
    }
    finish(r);
    return (st_clock_monotonic_s() - start) * 1e3 / steps;
}

static st_step *create_step(rig *r, const batch *b) {
    const rig_shape *s = r->shape;
    float frequencies[256];
    for (size_t i = 0; i < ST_COUNT(frequencies); i++)
        frequencies[i] = powf(500000.0F, -2.0F * (float)i / (float)s->head_dim);
    st_step_spec spec = {
        .max_rows = b->rows,
        .max_sequences = b->outputs,
        .max_outputs = b->outputs,
        .max_context = b->longest,
        .hidden = s->hidden,
        .intermediate = s->intermediate,
        .vocabulary = s->vocabulary,
        .heads = s->heads,
        .kv_heads = s->kv_heads,
        .head_dim = r->caches->head_dim,
        .block_tokens = BLOCK_TOKENS,
        .ropes = {{frequencies, s->rotated_dims ? s->rotated_dims : s->head_dim, 1},
                  {frequencies, s->full_head_dim, 1}},
        .window = s->window,
        .experts = s->experts,
        .state_pages = r->state_pages,
        .recurrent = s->recurrent,
        .layer_heads = {{s->full_kv_heads, s->full_head_dim}, {s->kv_heads, s->head_dim}}};
    return need(r, r->kernels->step_create(r->device, &spec, &r->error));
}

double rig_time_ms(rig *r, uint32_t stages, const rig_group *groups, uint32_t group_count,
                   double run_ms) {
    r->stages = stages;
    batch *b = make_batch(r, groups, group_count);
    r->step = create_step(r, b);
    if (b->rows == b->outputs)
        r->kernels->step_record(r->step, rig_forward, r);
    run_steps_ms(r, b, 1);
    uint32_t steps = (uint32_t)ceil(run_ms / run_steps_ms(r, b, 1));
    run_steps_ms(r, b, steps / 2 + 1);
    double step_ms = run_steps_ms(r, b, steps);
    r->kernels->step_free(r->step);
    free(b->tables);
    free(b->blocks);
    free(b->pages);
    free(b);
    return step_ms;
}
