/* Paged attention. Whatever no sequence has written holds NaN.
 *
 * A GPU rounds each attention weight, which adds noise of about 0.45 roundings of the head's RMS.
 * That RMS is itself known only to a third, so 6 is past six standard deviations. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/tiling/batch.h"
#include "tests/kernels/fixtures.h"

static const tolerance ALLOWED = {2, 6, .by_row = true};

#define HEADS(heads, kv_heads, head_dim, block_tokens)                                             \
    { 64, 64, 64, heads, kv_heads, head_dim, block_tokens, NATIVE, .window = 0 }

static const geometry MODELS[] = {
    HEADS(2, 2, 64, 16),   HEADS(9, 3, 64, 64),    HEADS(7, 1, 64, 128), HEADS(16, 1, 64, 32),
    HEADS(4, 2, 80, 32),   HEADS(3, 1, 96, 16),    HEADS(1, 1, 128, 32), HEADS(8, 2, 128, 64),
    HEADS(7, 1, 128, 16),  HEADS(16, 1, 128, 128), HEADS(17, 1, 64, 64), HEADS(40, 2, 128, 32),
    HEADS(8, 1, 256, 128), HEADS(2, 2, 256, 16),
};

static geometry in_fp8(geometry model) {
    model.kv_dtype = ST_KV_FP8;
    if (model.block_tokens == 32) { /* as a checkpoint might have them */
        model.kv_scales[ST_KV_KEY] = 0.013F;
        model.kv_scales[ST_KV_VALUE] = 0.7F;
    }
    return model;
}

static const geometry LARGE_MODELS[] = {HEADS(32, 8, 128, 64), HEADS(9, 3, 64, 16),
                                        HEADS(1, 1, 64, 128)};

typedef struct {
    const char *name;
    sequence_group groups[20];
} attention_case;

static const char RECORDED[] = "recorded decodes"; /* a case of this name is replayed */
/* In a case whose name has "drafts", every row needs logits. */

/* One row with this many keys, and a whole prompt of this length: each with its neighbours. */
#define DECODES_AROUND(keys)                                                                       \
    {1, (keys)-2, 1, 0}, {1, (keys)-1, 1, 0}, {                                                    \
        1, keys, 1, 0                                                                              \
    }
#define PROMPTS_AROUND(rows)                                                                       \
    {1, 0, (rows)-1, 0}, {1, 0, rows, 0}, {                                                        \
        1, 0, (rows) + 1, 0                                                                        \
    }

static const attention_case DECODES[] = {
    {"one key", {{1, 0, 1, 0}}},
    {"around each tile",
     {DECODES_AROUND(2), DECODES_AROUND(16), DECODES_AROUND(32), DECODES_AROUND(64),
      DECODES_AROUND(128), DECODES_AROUND(256)}},
    {"one long", {{1, 2500, 1, 100}}},
    {"hundreds of short", {{300, 0, 1, 20}}},
    {"ragged", {{3, 0, 1, 100}, {1, 1500, 1, 100}, {12, 0, 1, 200}}},
};

static const attention_case PREFILLS[] = {
    {"two rows", {{1, 0, 2, 0}}},
    {"short prompts", {PROMPTS_AROUND(16), PROMPTS_AROUND(32), PROMPTS_AROUND(64)}},
    {"prompts around 128", {PROMPTS_AROUND(128)}},
    {"prompts around 256", {PROMPTS_AROUND(256)}},
    {"one prompt", {{1, 0, 700, 0}}},
    {"many prompts", {{150, 0, 3, 0}}},
};

static const attention_case MIXED[] = {
    {"chunks around 64 cached", {{1, 63, 2, 0}, {1, 64, 17, 0}, {1, 65, 63, 0}, {1, 1, 64, 0}}},
    {"chunks around 128 cached", {{1, 127, 129, 0}, {1, 128, 128, 0}, {1, 129, 127, 0}}},
    {"a short chunk of a long prompt", {{1, 1000, 5, 100}}},
    {"a long chunk", {{1, 300, 300, 100}}},
    {"decodes and chunks", {{9, 0, 1, 200}, {2, 0, 20, 100}, {1, 0, 40, 0}}},
    {"many decodes and chunks", {{70, 0, 1, 200}, {2, 0, 150, 200}, {1, 0, 200, 0}}},
    {"drafts",
     {{2, 0, 1, 99}, {1, 62, 5, 0}, {5, 0, 4, 300}, {1, 120, 16, 0}, {1, 9, 17, 0}, {1, 70, 3, 0}}},
    {"one row after a chunk", {{1, 50, 1, 50}, {1, 10, 9, 0}, {2, 100, 1, 100}}},
};

static const attention_case LARGE[] = {
    {"one very long", {{1, 32767, 1, 0}}},
    {"very ragged", {{1, 16384, 1, 0}, {127, 200, 1, 100}}},
    {"a full decode batch", {{256, 0, 1, 400}}},
    {"drafts that share their keys", {{6, 2000, 5, 200}, {1, 8190, 8, 0}}},
    {"a long prompt", {{1, 0, 4100, 0}}},
    {"a full mixed batch", {{32, 500, 1, 1000}, {1, 3000, 500, 100}, {3, 0, 513, 0}}},
};

typedef struct {
    steps step;
    mirror queries, out, sinks;
    bool has_sinks;
    kv_pool pool;
    bool recorded;
    const rig *r;
    uint32_t d; /* the device that `forward` runs on */
} attention;

static void forward(void *context, st_step_shape shape) {
    (void)shape;
    const attention *a = context;
    const st_kernels *kernels = a->r->devices[a->d]->kernels;
    st_kv_cache cache = pool_on(&a->pool, a->d);
    st_attention_spec spec = a->step.attention;
    spec.sinks = a->has_sinks ? a->sinks.at[a->d] : NULL;
    kernels->attend(a->step.on[a->d], a->out.at[a->d], a->queries.at[a->d], &cache, &spec);
}

static void attend(const rig *r, uint32_t d, void *context) {
    attention *a = context;
    a->d = d;
    if (a->recorded && d != ORACLE)
        r->devices[d]->kernels->step_run(a->step.on[d], forward, a);
    else
        forward(a, a->step.padded);
}

/* Leaves out the batch's last row, so that a recording has a row of padding. */
static void record(attention *a, const batch *work) {
    for (a->d = 1; a->d < a->r->count; a->d++)
        a->r->devices[a->d]->kernels->step_record(a->step.on[a->d], forward, a);
    steps_load(a->r, &a->step, work->sequences, work->count - 1);
    size_t width = a->queries.width;
    a->out.written -= width;
    a->out.padded = a->step.padded.rows * width;
}

typedef struct {
    float spread;
    bool positive_values; /* so that a long sum grows, and would lose its last terms in few bits */
} filling;

/* Any finite code, with most in the top four binades, and a scale that differs between tokens. */
static void fill_codes(rig *r, uint8_t *codes, uint8_t *exponent, uint32_t dim, float spread,
                       bool positive) {
    *exponent = (uint8_t)(4 * (20 - 9 + ilogbf(spread)) - (int)rig_below(r, 9));
    for (uint32_t i = 0; i < dim; i++) {
        uint32_t bits = rig_below(r, 1 << 20), magnitude = (bits >> 4) % (bits & 14 ? 32 : 127);
        codes[i] = (uint8_t)((positive ? 0 : bits << 7) | (0x7E - magnitude));
    }
}

static void fill_token(rig *r, kv_pool *pool, uint32_t block, uint32_t token, filling with) {
    const st_kv_cache *layout = &pool->layout;
    for (uint32_t i = 0; i < 2 * layout->kv_heads; i++) {
        st_kv_part part = i % 2;
        bool positive = with.positive_values && part == ST_KV_VALUE;
        size_t pair = st_kv_pair_offset(layout, block, POOL_LAYER, i / 2) - pool->skipped;
        size_t row = pair + st_kv_row_offset(layout, part, token);
        uint8_t *bytes = pool->memory.start;
        if (layout->dtype == ST_KV_FP8)
            fill_codes(r, bytes + row, bytes + pair + st_kv_exponent_offset(layout, part, token),
                       layout->head_dim, with.spread, positive);
        else
            mirror_randomize(r, &pool->memory, row / 2, layout->head_dim, with.spread);
    }
}

/* Keys and values that no row sees are finite, but large enough to show at any weight. A block that
 * several sequences have is filled once. */
static void fill_cache(rig *r, kv_pool *pool, const batch *work, const geometry *model,
                       bool positive_values) {
    uint32_t size = pool->layout.block_tokens, window = model->window;
    bool *filled = st_alloc(pool->layout.blocks, sizeof *filled);
    for (const st_batch_sequence *q = work->sequences; q < work->sequences + work->count; q++) {
        for (uint32_t position = 0; position < q->cached + q->rows; position++) {
            uint32_t block = q->blocks[position / size], token = position % size;
            bool unseen = (window > 0 && position + window <= q->cached) ||
                          (model->skips_first && position == 0 && q->cached > 0);
            if (!filled[block])
                fill_token(r, pool, block, token, (filling){unseen ? 1000 : 1, positive_values});
            filled[block] |= token == size - 1;
        }
    }
    free(filled);
}

enum { LONG_CONTEXT = 1 << 17 };

static void check_batch(rig *r, const geometry *model, const batch *work, uint32_t first_block,
                        bool recorded) {
    attention a = {.step = steps_create(r, model, work), .recorded = recorded, .r = r};
    size_t width = (size_t)model->heads * model->head_dim;
    a.queries = rows_create(r, "queries", r->dtype, &a.step, width, work->rows, work->rows);
    a.out = rows_create(r, "out[row * heads + head]", r->dtype, &a.step, width, work->rows,
                        a.step.padded.rows);
    a.out.width = model->head_dim;
    /* Scores have a third of this spread: most heads attend widely, and some to one key. */
    for (size_t at = 0; at < a.queries.written; at += model->head_dim)
        mirror_randomize(r, &a.queries, at, model->head_dim, rig_below(r, 8) ? 4 : 40);
    a.pool = pool_create(r, model, work, first_block);
    fill_cache(r, &a.pool, work, model, work->longest == LONG_CONTEXT);
    a.has_sinks = model->sinks;
    a.sinks = mirror_create(r, "sinks", ST_DTYPE_FP32, 1, model->heads, 0);
    mirror_randomize(r, &a.sinks, 0, model->heads, 6);
    if (recorded)
        record(&a, work);
    rig_check(r, attend, &a, (mirror *[]){&a.queries, &a.pool.memory, &a.sinks, NULL},
              (mirror *[]){&a.out, NULL}, ALLOWED);
    mirror_free(r, &a.queries);
    mirror_free(r, &a.out);
    mirror_free(r, &a.sinks);
    mirror_free(r, &a.pool.memory);
    steps_free(r, &a.step);
}

static void label(rig *r, const char *name, const geometry *model) {
    rig_label(r, "%s, heads %u/%u of %u, blocks of %u, window %u%s%s", name, model->heads,
              model->kv_heads, model->head_dim, model->block_tokens, model->window,
              model->kv_dtype == ST_KV_FP8 ? ", FP8" : "", model->sinks ? ", sinks" : "");
}

static void check_case(rig *r, const geometry *model, const attention_case *shape,
                       uint32_t first_block) {
    label(r, shape->name, model);
    batch work = batch_create(r, model, shape->groups, first_block);
    for (uint32_t i = 0; i < work.count && strstr(shape->name, "drafts"); i++)
        work.sequences[i].outputs = work.sequences[i].rows;
    /* Making and copying the pool costs the reference about 8 multiplications an element. */
    uint64_t pool = 2ULL * work.blocks * model->block_tokens * model->kv_heads;
    if (rig_affords(r, (2 * work.scores * model->heads + 8 * pool) * model->head_dim))
        check_batch(r, model, &work, first_block, shape->name == RECORDED);
    batch_free(&work);
}

#define CHECK_ALL(r, models, cases)                                                                \
    for (size_t i = 0; i < ST_COUNT(models) * ST_COUNT(cases); i++)                                \
    check_case(r, &(models)[i / ST_COUNT(cases)], &(cases)[i % ST_COUNT(cases)], 0)

/* Gemma 4's two kinds of layer, in a step that has room for both. */
static void attend_unlike_heads(rig *r) {
    static const geometry GEMMA[] = {
        {64, 64, 64, 4, 2, 256, 16, .window = 40, .wider_step = true},
        {64, 64, 64, 8, 1, 512, 64, .wider_step = true},
        {64, 64, 64, 2, 1, 512, 16, .kv_dtype = ST_KV_FP8, .wider_step = true},
    };
    static const attention_case ROWS[] = {{"mixed", {{2, 60, 1, 30}, {1, 59, 9, 0}}}};
    CHECK_ALL(r, GEMMA, ROWS);
}
EVERY_BACK_END(attend_unlike_heads)

static void attend_decode(rig *r) {
    CHECK_ALL(r, MODELS, DECODES);
}
EVERY_BACK_END(attend_decode)

static void attend_prefill(rig *r) {
    CHECK_ALL(r, MODELS, PREFILLS);
}
EVERY_BACK_END(attend_prefill)

static void attend_mixed(rig *r) {
    CHECK_ALL(r, MODELS, MIXED);
}
EVERY_BACK_END(attend_mixed)

/* On the CPU the models take turns, since every one runs the same code. */
static void check_in_fp8(rig *r, const attention_case *cases, size_t count) {
    for (size_t i = 0; i < ST_COUNT(MODELS) * count; i++) {
        geometry model = in_fp8(MODELS[i / count]);
        if (r->gpu || (i / count + i % count + r->dtype) % 4 == 0)
            check_case(r, &model, &cases[i % count], 0);
    }
}

static void attend_decode_in_fp8(rig *r) {
    check_in_fp8(r, DECODES, ST_COUNT(DECODES));
}
EVERY_BACK_END(attend_decode_in_fp8)

static void attend_prefill_in_fp8(rig *r) {
    check_in_fp8(r, PREFILLS, ST_COUNT(PREFILLS));
}
BOTH_TIERS(attend_prefill_in_fp8)

static void attend_mixed_in_fp8(rig *r) {
    check_in_fp8(r, MIXED, ST_COUNT(MIXED));
}
EVERY_BACK_END(attend_mixed_in_fp8)

static void attend_to_128k_tokens_in_fp8_large(rig *r) {
    geometry model =
        in_fp8(r->gpu ? (geometry)HEADS(8, 1, 128, 64) : (geometry)HEADS(2, 1, 16, 64));
    sequence_group groups[] = {
        {1, LONG_CONTEXT - 1, 1, 0}, {r->gpu, LONG_CONTEXT - 20, 20, 0}, {0}};
    label(r, "128k tokens", &model);
    batch work = batch_create(r, &model, groups, 0);
    check_batch(r, &model, &work, 0, false);
    batch_free(&work);
}
EVERY_BACK_END(attend_to_128k_tokens_in_fp8_large)

/* Lengths at which the window's start is either side of the sequence's, of a block's and of a
 * tile's. */
static void check_window(rig *r, geometry model, uint32_t w) {
    const attention_case cases[] = {
        {"decodes as the window starts to move",
         {{1, w - ST_MIN(w, 2), 1, 0}, {1, w - 1, 1, 0}, {1, w, 1, 0}}},
        {"decodes past the window",
         {DECODES_AROUND(w + 16), DECODES_AROUND(w + 64), DECODES_AROUND(w + 128)}},
        {"one decode far past the window", {{1, w + 2000, 1, 100}}},
        {RECORDED, {{4, 0, 1, w + 200}, {2, w + 300, 1, 300}}},
        {"drafts past the window", {{1, w - 1, 4, 0}, {3, w + 50, 5, 100}}},
        {"a prompt past the window", {{1, 0, w + 140, 0}}},
        {"a long prompt", {{1, 0, w + 600, 0}}},
        {"chunks past the window", {{1, w - 1, 3, 0}, {1, w + 63, 66, 0}, {1, w + 250, 9, 100}}},
        {"decodes and long chunks", {{9, 0, 1, w + 300}, {1, w / 2, 257, 0}, {1, w + 127, 129, 0}}},
    };
    model.window = w;
    for (size_t i = 0; i < ST_COUNT(cases); i++)
        check_case(r, &model, &cases[i], 0);
}

/* A GPU takes every other model, and the reference one that is cheap enough for most cases. */
static void attend_window(rig *r) {
    static const uint32_t WINDOWS[] = {1, 5, 63, 64, 65, 127, 128, 129, 200, 1000};
    static const size_t CHEAP[] = {4, 0, 5, 6};
    for (size_t i = 0; i < ST_COUNT(WINDOWS); i++) {
        size_t turn = i + r->dtype;
        for (size_t model = turn % 2; r->gpu && model < ST_COUNT(MODELS); model += 2)
            check_window(r, MODELS[model], WINDOWS[i]);
        if (!r->gpu)
            check_window(r, MODELS[CHEAP[turn % ST_COUNT(CHEAP)]], WINDOWS[i]);
    }
}
EVERY_BACK_END(attend_window)

static void attend_past_the_first_key(rig *r) {
    static const attention_case ROWS[] = {
        {"decodes", {DECODES_AROUND(2), DECODES_AROUND(17), DECODES_AROUND(65), {1, 700, 1, 9}}},
        {RECORDED, {{6, 0, 1, 150}}},
    };
    for (size_t n = r->dtype % 2; n < ST_COUNT(MODELS); n += r->gpu ? 1 : 4) {
        geometry model[] = {n % 3 ? MODELS[n] : in_fp8(MODELS[n])};
        model->skips_first = true;
        for (model->window = 0; model->window <= 64; model->window += 64)
            CHECK_ALL(r, model, ROWS);
    }
}
EVERY_BACK_END(attend_past_the_first_key)

/* The first has gpt-oss's heads. */
static void attend_with_sinks_and_a_scale(rig *r) {
    static const geometry SUNK[] = {HEADS(16, 2, 64, 64), HEADS(3, 1, 80, 16),
                                    HEADS(20, 1, 128, 32), HEADS(2, 1, 256, 64)};
    for (size_t i = 0; i < 2 * (r->gpu ? ST_COUNT(SUNK) : 1); i++) {
        geometry model = i % 2 ? in_fp8(SUNK[i / 2]) : SUNK[i / 2];
        model.sinks = true;
        model.scale = 0.05F;
        check_window(r, model, 128);
        for (size_t j = 0; j < ST_COUNT(DECODES); j++)
            check_case(r, &model, &DECODES[j], 0);
        check_case(r, &model, &MIXED[4], 0);
    }
}
EVERY_BACK_END(attend_with_sinks_and_a_scale)

/* Gemma 4's heads, and groups that fill a GPU's 16 rows and need a second slice. */
static void attend_wide_heads(rig *r) {
    static const geometry WIDE[] = {HEADS(16, 2, 512, 64), HEADS(1, 1, 512, 16),
                                    HEADS(17, 1, 512, 128), HEADS(2, 2, 512, 32)};
    for (size_t n = 0; n < ST_COUNT(WIDE); n++) {
        geometry model[] = {(n + r->dtype) % 2 ? in_fp8(WIDE[n]) : WIDE[n]};
        model->sinks = n == 3;
        CHECK_ALL(r, model, DECODES);
        CHECK_ALL(r, model, PREFILLS);
        CHECK_ALL(r, model, MIXED);
        check_window(r, *model, 70);
    }
}
BOTH_TIERS(attend_wide_heads)

/* These sequences take the first one's blocks for its first `tokens`. */
typedef struct {
    uint32_t first, count, tokens;
} shared_prefix;

/* The blocks that are left in use are numbered afresh, in their old order. */
static void share_blocks(batch *work, const shared_prefix *prefixes, uint32_t block_tokens) {
    for (const shared_prefix *p = prefixes; p->count > 0; p++)
        for (uint32_t i = 1; i < p->count; i++)
            for (uint32_t block = 0; block < p->tokens / block_tokens; block++)
                ((uint32_t *)work->sequences[p->first + i].blocks)[block] =
                    work->sequences[p->first].blocks[block];
    uint32_t *numbers = st_alloc(work->blocks, sizeof *numbers), entries = work->blocks, used = 0;
    for (uint32_t i = 0; i < entries; i++)
        numbers[work->tables[i]] = 1;
    for (uint32_t block = 0; block < entries; block++)
        numbers[block] = numbers[block] ? used++ : 0;
    for (uint32_t i = 0; i < entries; i++)
        work->tables[i] = numbers[work->tables[i]];
    work->blocks = used;
    free(numbers);
}

static bool takes_prefix_tiles(const geometry *model, const batch *work) {
    st_step_spec spec = {.max_rows = work->rows,
                         .max_sequences = work->count,
                         .max_outputs = work->count,
                         .max_context = work->longest,
                         .heads = model->heads,
                         .kv_heads = model->kv_heads,
                         .head_dim = model->head_dim,
                         .block_tokens = model->block_tokens};
    st_decode_grid grid = st_decode_grid_for(&spec, 100, 100);
    size_t bytes = st_gpu_batch_capacity(&spec, grid);
    char *memory = st_alloc(bytes, 1);
    st_step_shape shape = {work->rows, work->count};
    st_gpu_batch written;
    st_gpu_batch_write(&written, memory, &spec, grid, shape, work->sequences, work->count);
    free(memory);
    return written.shares;
}

static void check_shared(rig *r, const geometry *model, const attention_case *shape,
                         const shared_prefix *prefixes) {
    label(r, shape->name, model);
    batch work = batch_create(r, model, shape->groups, 0);
    share_blocks(&work, prefixes, model->block_tokens);
    cr_assert(takes_prefix_tiles(model, &work), "%s", r->label);
    check_batch(r, model, &work, 0, shape->name == RECORDED);
    batch_free(&work);
}

static void attend_to_shared_prefixes(rig *r) {
    static const geometry SHARING[] = {HEADS(8, 2, 128, 64), HEADS(9, 3, 64, 16),
                                       HEADS(2, 2, 80, 32), HEADS(20, 1, 128, 128),
                                       HEADS(4, 1, 256, 32)};
    for (size_t i = 0; i < 2 * ST_COUNT(SHARING); i++) {
        geometry model = i % 2 ? in_fp8(SHARING[i / 2]) : SHARING[i / 2];
        model.sinks = i % 3 == 0;
        check_shared(
            r, &model,
            &(attention_case){RECORDED, {{1, 2048, 1, 0}, {69, 2048, 1, 300}, {3, 0, 1, 900}}},
            (shared_prefix[]){{0, 70, 2048}, {0}});
        check_shared(
            r, &model,
            &(attention_case){
                "a tree of prefixes, and a chunk",
                {{2, 0, 1, 50}, {50, 1700, 1, 200}, {9, 4000, 1, 100}, {1, 200, 150, 0}}},
            (shared_prefix[]){
                {2, 50, 700}, {2, 20, 1650}, {30, 4, 1700}, {40, 2, 1536}, {52, 9, 4000}, {0}});
    }
}
BOTH_TIERS(attend_to_shared_prefixes)

/* For the race check, which is too slow for the lists above: rings that go round, ragged tiles,
 * heads that span several runs, and several jobs for each of Hopper's persistent blocks. */
static void attend_briefly(rig *r) {
    static const geometry BRIEF_MODELS[] = {HEADS(2, 1, 64, 16), HEADS(9, 1, 128, 64),
                                            HEADS(1, 1, 256, 32)};
    static const attention_case BRIEF[] = {
        {"decodes and a chunk", {{1, 1500, 1, 0}, {5, 0, 1, 200}, {1, 300, 140, 0}}}};
    for (size_t i = 0; i < 2 * ST_COUNT(BRIEF_MODELS); i++) {
        geometry model = i % 2 ? in_fp8(BRIEF_MODELS[i / 2]) : BRIEF_MODELS[i / 2];
        check_case(r, &model, BRIEF, 0);
    }
}
BOTH_TIERS(attend_briefly)

static void attend_many_jobs_briefly(rig *r) {
    static const geometry MODEL = HEADS(9, 3, 64, 64);
    static const attention_case PROMPTS = {"many prompts", {{45, 0, 3, 0}}};
    geometry fp8 = in_fp8(MODEL);
    check_case(r, &MODEL, &PROMPTS, 0);
    check_case(r, &fp8, &PROMPTS, 0);
}
BOTH_TIERS(attend_many_jobs_briefly)

static void attend_long_runs_briefly(rig *r) {
    static const geometry MODEL = HEADS(8, 8, 128, 64);
    check_case(r, &MODEL, &(attention_case){"long decodes", {{3, 2800, 1, 100}}}, 0);
}
BOTH_TIERS(attend_long_runs_briefly)

static void attend_to_a_shared_prefix_briefly(rig *r) {
    static const geometry MODEL = HEADS(8, 4, 128, 64);
    check_shared(r, &MODEL, &(attention_case){"a shared prefix", {{45, 384, 1, 60}}},
                 (shared_prefix[]){{0, 45, 384}, {0}});
}
BOTH_TIERS(attend_to_a_shared_prefix_briefly)

static void attend_wide_heads_briefly(rig *r) {
    static const geometry MODEL = HEADS(4, 2, 512, 32), SHARING = HEADS(2, 1, 512, 64);
    static const attention_case BRIEF = {
        "drafts and a chunk", {{1, 700, 1, 0}, {3, 0, 1, 99}, {1, 62, 4, 0}, {1, 30, 140, 0}}};
    geometry model = r->dtype == ST_DTYPE_FP16 ? in_fp8(MODEL) : MODEL;
    check_case(r, &model, &BRIEF, 0);
    model = r->dtype == ST_DTYPE_BF16 ? in_fp8(SHARING) : SHARING;
    check_shared(r, &model, &(attention_case){RECORDED, {{70, 256, 1, 20}}},
                 (shared_prefix[]){{0, 70, 256}, {0}});
}
BOTH_TIERS(attend_wide_heads_briefly)

static void attend_in_fp8_large(rig *r) {
    geometry model = in_fp8(LARGE_MODELS[0]);
    for (size_t i = 0; i < ST_COUNT(LARGE); i++)
        check_case(r, &model, &LARGE[i], 0);
}
BOTH_TIERS(attend_in_fp8_large)

static void attend_large(rig *r) {
    CHECK_ALL(r, LARGE_MODELS, LARGE);
}
EVERY_BACK_END(attend_large)

static void attend_past_2_31_elements_large(rig *r) {
    static const geometry MODEL = HEADS(8, 2, 128, 64);
    static const attention_case BOTH = {"a far pool", {{3, 0, 1, 200}, {1, 70, 40, 0}}};
    geometry fp8 = in_fp8(MODEL);
    check_case(r, &MODEL, &BOTH, pool_far_block(r, &MODEL));
    check_case(r, &fp8, &BOTH, 2 * pool_far_block(r, &fp8));
}
EVERY_BACK_END(attend_past_2_31_elements_large)

/* Heads that CUDA refuses. */
static void odd_heads(rig *r) {
    static const geometry ODD[] = {HEADS(8, 4, 8, 16), HEADS(3, 1, 10, 64)};
    geometry fp8 = in_fp8(ODD[1]);
    CHECK_ALL(r, ODD, MIXED);
    check_case(r, &fp8, &MIXED[4], 0);
}

Test(cpu, attend_with_odd_heads) {
    rig_run(CPU, odd_heads);
}
