/* Steps run back to back with two in flight, as they do under load, and the heaviest come first: a
 * card at its power limit is slower than one that has rested. */
#include "engine/step/profiler.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/statistics.h"
#include "engine/model/rank.h"
#include "models/hub/hub.h"
#include "scheduler/planner/profile.h"

static const double TRIAL_S = 0.1, HEATING_S = 1.5;
static const st_sampling GREEDY = {.top_p = 1, .repetition_penalty = 1, .logprobs = -1};

enum {
    CPU_ROUNDS = 3,   /* of every trial, since other work may take a core during any one */
    TRIAL_STEPS = 16, /* unless they outlast its time */
    STAIRS = 12,      /* tiles whose edges are each timed; from there on, sizes grow by shares */
    WIDE_TILE = 64,   /* a narrower one makes no stair worth timing on both sides */
    RAGGED_TILES = 4, /* narrow ones within which every count of decode rows is timed */
    LONG_CONTEXT = 2048,
    USUAL_DECODING = 96,
    MOST_DECODE_TOKENS = 1 << 18,
};

/* Sequences that decode, and then one that prefills if it has rows. */
typedef struct {
    uint32_t decoding, context;
    uint32_t rows, cached;
} trial;

typedef struct {
    st_rank *rank;
    st_profile profile;
    st_event *events[ST_STEPS_IN_FLIGHT];
    int32_t *tokens;
    st_batch_sequence *sequences;
    st_sample_request *requests;
    ST_VECTOR(uint32_t) blocks;
    uint32_t max_context, long_context;
    /* Fresh prompts fill the pool in order, and other sequences take turns at what they wrote. So
     * attention reads real values, from memory rather than from a cache. */
    uint64_t filled, read, draws;
    st_error *error;
} profiler;

/* The pool is cut into a region for each lane and one for states, since a page that one group has
 * written may be no number to another. */
static uint32_t state_region(const st_rank *rank) {
    uint32_t each = rank->spec.state_pages;
    return each ? ST_MAX(rank->pool.pages / each / 2, 1) * each : 0;
}

static uint32_t lane_region(const st_rank *rank) {
    return (rank->pool.pages - state_region(rank)) / rank->spec.lanes;
}

static uint32_t next_block(profiler *p, bool fresh) {
    uint32_t pool = lane_region(p->rank);
    return (uint32_t)(fresh ? p->filled++ % pool : p->read++ % ST_MIN(ST_MAX(p->filled, 1), pool));
}

/* Lists each lane's pages for this many blocks, and then each sequence's state. */
static void choose_pages(profiler *p, uint32_t blocks, uint32_t sequences, bool fresh) {
    const st_rank *rank = p->rank;
    p->blocks.count = 0;
    for (uint32_t i = 0; i < blocks; i++)
        ST_PUSH(&p->blocks, next_block(p, fresh));
    for (uint32_t i = 0; i < blocks * (rank->spec.lanes - 1); i++) {
        uint32_t page = p->blocks.items[i] + lane_region(rank);
        ST_PUSH(&p->blocks, page);
    }
    for (uint32_t i = 0; i < sequences * rank->spec.state_pages; i++)
        ST_PUSH(&p->blocks, rank->pool.pages - 1 - i % state_region(rank));
}

static st_step_work build_batch(profiler *p, trial shape) {
    const st_step_spec *spec = &p->rank->spec;
    uint32_t block_tokens = spec->block_tokens;
    uint32_t each = shape.context / block_tokens + 1, count = shape.decoding + (shape.rows > 0);
    uint32_t blocks = shape.decoding * each + ST_CEIL_DIV(shape.cached + shape.rows, block_tokens);
    choose_pages(p, blocks, count,
                 shape.decoding + shape.cached == 0 && shape.rows % block_tokens == 0);
    st_step_work work = {0};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t cached = i < shape.decoding ? shape.context : shape.cached;
        uint32_t rows = i < shape.decoding ? 1 : shape.rows;
        const uint32_t *state =
            p->blocks.items + (size_t)blocks * spec->lanes + (size_t)i * spec->state_pages;
        p->sequences[i] = (st_batch_sequence){.cached = cached,
                                              .rows = rows,
                                              .outputs = 1,
                                              .tokens = p->tokens + i,
                                              .slot = i,
                                              .blocks = p->blocks.items + (size_t)i * each,
                                              .lane_stride = blocks,
                                              .state = {state, state}};
        p->requests[i] =
            (st_sample_request){.sampling = GREEDY, .slot = i, .position = cached + rows};
        st_step_work_add(&work, cached, rows, 1);
    }
    return work;
}

static st_step_work queue_step(profiler *p, trial shape, uint32_t number) {
    st_rank *rank = p->rank;
    const st_kernels *kernels = rank->device->kernels;
    // A state that is not at its sequence's position would apply stored rows again in every step.
    if (rank->spec.state_pages > 0)
        shape.context = ST_MIN(shape.context + number, p->max_context - 1);
    st_step_work work = build_batch(p, shape);
    st_rank_forward(rank, p->sequences, work.outputs);
    kernels->sample(rank->sampler, rank->results[number % ST_STEPS_IN_FLIGHT], rank->forward.logits,
                    p->requests, work.outputs);
    kernels->event_record(rank->device, p->events[number % ST_STEPS_IN_FLIGHT]);
    return work;
}

static bool wait_for_step(const profiler *p, uint32_t number) {
    st_device *device = p->rank->device;
    return device->kernels->event_wait(device, p->events[number % ST_STEPS_IN_FLIGHT], p->error);
}

/* The mean of all steps but the first, which starts on an idle device. */
static bool repeat(profiler *p, trial shape, double seconds, st_timed_step *timed) {
    double queued_s = st_clock_monotonic_s();
    timed->work = queue_step(p, shape, 0);
    queue_step(p, shape, 1);
    if (!wait_for_step(p, 0))
        return false;
    double first_s = st_clock_monotonic_s();
    uint32_t last = 1;
    while (last < TRIAL_STEPS && st_clock_monotonic_s() - queued_s < seconds) {
        queue_step(p, shape, ++last);
        if (!wait_for_step(p, last - 1))
            return false;
    }
    bool ended = wait_for_step(p, last);
    timed->seconds = (st_clock_monotonic_s() - first_s) / last;
    return ended;
}

/* Whatever the model's context cannot hold is cut off. */
static bool measure(profiler *p, trial shape) {
    shape.context = ST_MIN(shape.context, p->max_context - 1);
    shape.rows = ST_MIN(shape.rows, p->max_context);
    shape.cached = ST_MIN(shape.cached, p->max_context - shape.rows);
    st_timed_step timed;
    if (!repeat(p, shape, TRIAL_S, &timed))
        return false;
    ST_PUSH(&p->profile.steps, timed);
    return true;
}

/* From a half to one and a half times as much, so that the fit can tell the terms apart. */
static uint32_t about(profiler *p, uint32_t usual) {
    return usual / 2 + (uint32_t)(st_random_bits(1, p->draws++) % (usual + 1));
}

static bool measure_mixed(profiler *p, uint32_t rows) {
    uint32_t decoding = about(p, ST_MIN(USUAL_DECODING, rows / 3));
    decoding = ST_MIN(ST_MIN(decoding, rows - 2), p->rank->spec.max_sequences - 1);
    uint32_t context = about(p, p->long_context / 2), cached = about(p, p->long_context / 4);
    return measure(p, (trial){decoding, context, rows - decoding, cached});
}

static uint32_t fewer_rows(uint32_t rows, uint32_t tile) {
    uint32_t stride = tile;
    while (rows > STAIRS * tile && stride * 8 <= rows)
        stride *= 2;
    return rows > tile ? (rows - 1) / stride * stride : rows / 2;
}

static bool measure_prefill(profiler *p) {
    uint32_t tile = p->rank->tile_rows, most = ST_MIN(p->rank->spec.max_rows, p->max_context);
    st_timed_step ignored;
    if (!repeat(p, (trial){.rows = most}, HEATING_S, &ignored))
        return false;
    for (uint32_t rows = most; rows > 1; rows = fewer_rows(rows, tile)) {
        bool stair = tile >= WIDE_TILE && rows % tile == 0 && rows < ST_MIN(STAIRS * tile, most);
        if ((stair && !measure_mixed(p, rows + 1)) || !measure(p, (trial){.rows = rows}) ||
            (rows <= LONG_CONTEXT && !measure_mixed(p, rows)))
            return false;
    }
    uint32_t chunk = ST_MIN(4 * tile, most);
    return measure(p, (trial){.rows = chunk, .cached = most}) &&
           measure(p, (trial){.rows = chunk, .cached = 4 * most});
}

static bool measure_decode_rows(profiler *p, uint32_t rows) {
    uint32_t context = ST_MIN(ST_MIN(p->long_context, p->max_context), MOST_DECODE_TOKENS / rows);
    return measure(p, (trial){.decoding = rows, .context = context}) &&
           measure(p, (trial){.decoding = rows, .context = context / 4});
}

/* A narrow tile that is partly filled can take longer than a full one. Prefill is cut to whole
 * tiles, but decode has as many rows as there are sequences, so the edges alone would flatter it.
 */
static bool measure_between(profiler *p, uint32_t below, uint32_t above) {
    for (uint32_t rows = above - 1; rows > below; rows--) {
        bool wanted =
            rows < RAGGED_TILES * p->rank->tile_rows || rows == above - 1 || rows == below + 1;
        if (wanted && !measure(p, (trial){.decoding = rows, .context = p->long_context / 4}))
            return false;
    }
    return true;
}

static bool measure_decode(profiler *p) {
    uint32_t tile = p->rank->tile_rows, most = p->rank->spec.max_sequences;
    for (uint32_t rows = most; rows > 0;) {
        bool stair = tile >= WIDE_TILE && rows % tile == 0 && rows <= 2 * tile && rows < most;
        uint32_t next = fewer_rows(rows, rows > 4 * tile ? 2 * tile : tile);
        if ((stair && !measure_decode_rows(p, rows + 1)) || !measure_decode_rows(p, rows) ||
            (tile < WIDE_TILE && !measure_between(p, next, rows)))
            return false;
        rows = next;
    }
    return true;
}

/* Each round makes the same trials, and each trial keeps its median time. */
static bool measure_rounds(profiler *p, uint32_t rounds) {
    for (uint32_t round = 0; round < rounds; round++) {
        p->draws = 0;
        if (!measure_prefill(p) || !measure_decode(p))
            return false;
    }
    st_timed_step *steps = p->profile.steps.items;
    size_t count = p->profile.steps.count /= rounds;
    for (size_t i = 0; i < count; i++) {
        st_samples times = {0};
        for (uint32_t round = 0; round < rounds; round++)
            ST_PUSH(&times, steps[round * count + i].seconds);
        st_samples_sort(&times);
        steps[i].seconds = st_samples_percentile(&times, 50);
        free(times.items);
    }
    return true;
}

static st_profile describe(const st_rank *rank, const st_config *config) {
    st_device *device = rank->device;
    st_memory_info memory = device->kernels->memory_info(device);
    double accounted =
        (double)(st_kv_pool_bytes(&rank->pool) + st_model_weight_bytes(&rank->model));
    double taken = fmin((double)(memory.total_bytes - memory.free_bytes),
                        (double)memory.total_bytes * config->cache.memory_fraction);
    return (st_profile){.device = st_format("%s", device->name),
                        .backend = st_format("%s", device->backend),
                        .dtype = st_format("%s", st_dtype_name(device->dtype)),
                        .cpu_threads = config->cpu.threads,
                        .model = ST_MODEL_SHAPE(&rank->model),
                        .memory = {.total_bytes = memory.total_bytes,
                                   .workspace_bytes = (uint64_t)fmax(taken - accounted, 0),
                                   .link_bytes = device->kernels->link->open_bytes,
                                   .pool_tokens = (uint64_t)(rank->pool.pages / rank->spec.lanes) *
                                                  rank->spec.block_tokens},
                        .batch = {rank->spec.max_rows, rank->spec.max_sequences, rank->tile_rows}};
}

static bool profile_rank(st_rank *rank, const st_config *config, st_buf *out, st_error *error) {
    const st_step_spec *spec = &rank->spec;
    const st_kernels *kernels = rank->device->kernels;
    if (ST_MIN(spec->max_rows, spec->max_context) < 2)
        return st_fail(error, "a profile needs batch.rows and max_context above 1");
    profiler p = {.rank = rank,
                  .profile = describe(rank, config),
                  .tokens = st_alloc(spec->max_rows, sizeof *p.tokens),
                  .sequences = st_alloc(spec->max_sequences, sizeof *p.sequences),
                  .requests = st_alloc(spec->max_sequences, sizeof *p.requests),
                  .max_context = spec->max_context,
                  .long_context = ST_MIN(LONG_CONTEXT, 4 * spec->max_rows),
                  .error = error};
    for (uint32_t i = 0; i < spec->max_rows; i++)
        p.tokens[i] = (int32_t)(st_random_bits(0, i) % spec->vocabulary);
    for (uint32_t i = 0; i < spec->max_sequences; i++)
        kernels->sampler_reset(rank->sampler, i, &(st_sampler_history){0});
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++)
        p.events[i] = kernels->event_create(rank->device);
    st_log(ST_LOG_INFO, "timing steps on %s (%s); keep other work off it", rank->device->backend,
           rank->device->name);
    bool measured = measure_rounds(&p, st_profile_is_of_cpu(&p.profile) ? CPU_ROUNDS : 1);
    if (measured)
        st_profile_write(&p.profile, out);
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++)
        kernels->event_free(rank->device, p.events[i]);
    st_profile_free(&p.profile);
    free(p.tokens);
    free(p.sequences);
    free(p.requests);
    free(p.blocks.items);
    return measured;
}

bool st_profiler_run(st_config *config, st_buf *out, st_error *error) {
    st_error why_none;
    uint32_t gpus = st_config_needs_gpu_count(config) ? st_cuda_count(&why_none) : 0;
    if (!st_config_place_workers(config, gpus, error))
        return false;
    if (config->worker_count == 0 || config->workers[0].device_count != 1)
        return st_fail(error, "a profile is of one device that holds the whole model; leave out "
                              "workers, tensor_parallel and pipeline_parallel");
    if (config->cache.dtype != ST_KV_16_BITS)
        return st_fail(error, "the planner sizes pools in 16 bits, so it has no use for a profile "
                              "with an FP8 cache; leave out --kv-dtype or cache.dtype");
    if (config->quantization != ST_QUANTIZATION_NONE)
        return st_fail(error,
                       "the planner takes a model as it is stored, so it has no use for a profile "
                       "with --quantization; profile an FP8 checkpoint");
    st_config alone = *config;
    alone.worker_count = 1;
    st_hub_options wanted = {.weights = !config->dummy_weights, .revision = config->revision};
    char *folder = st_hub_resolve(config->model, wanted, error);
    st_rank *rank = folder ? st_rank_open(&alone, &(st_rank_place){0}, folder, error) : NULL;
    bool done = rank && profile_rank(rank, &alone, out, error);
    if (rank)
        st_rank_close(rank);
    free(folder);
    return done;
}
