/* A block table for each lane, over a pool whose pages have room to spare. The oracle is given one
 * lane's table as its only one. Other lanes' pages, and those that a window gave back, hold NaN. */
#include <stdlib.h>
#include <string.h>

#include "base/cache_layout.h"
#include "tests/kernels/fixtures.h"

typedef struct {
    uint32_t lanes, window_lanes, lane;
    bool recorded;
} lane_choice;

typedef struct {
    const rig *r;
    const geometry *model;
    lane_choice choice;
    batch work;
    uint32_t *tables; /* [lane][work.blocks] */
    steps step;
    kv_pool pool;
    mirror in, out;
    const weights *qkv; /* NULL: attend */
    uint32_t d;         /* the device that `forward` runs on */
} trial;

static bool in_window_lane(const trial *t) {
    return t->choice.lane + t->choice.window_lanes >= t->choice.lanes;
}

static const uint32_t *table_of(const trial *t, const st_batch_sequence *q, size_t lane) {
    return t->tables + lane * t->work.blocks + (q->blocks - t->work.tables);
}

static void forward(void *context, st_step_shape shape) {
    (void)shape;
    const trial *t = context;
    uint32_t d = t->d;
    const st_kernels *kernels = t->r->devices[d]->kernels;
    st_kv_cache cache = pool_on(&t->pool, d);
    st_attention_spec spec = t->step.attention;
    spec.lane = d == ORACLE ? 0 : t->choice.lane;
    spec.window = in_window_lane(t) ? t->model->window : 0;
    if (t->qkv)
        kernels->project_qkv(t->step.on[d], t->out.at[d], &cache, &spec, t->in.at[d],
                             t->qkv->on[d]);
    else
        kernels->attend(t->step.on[d], t->out.at[d], t->in.at[d], &cache, &spec);
}

static void run(const rig *r, uint32_t d, void *context) {
    trial *t = context;
    const st_kernels *kernels = r->devices[d]->kernels;
    st_batch_sequence *sequences = st_copy(t->work.sequences, t->work.count, sizeof *sequences);
    for (st_batch_sequence *q = sequences; q < sequences + t->work.count; q++) {
        q->blocks = table_of(t, q, d == ORACLE ? t->choice.lane : 0);
        q->lane_stride = t->work.blocks;
    }
    t->d = d;
    bool recorded = t->choice.recorded && d != ORACLE;
    if (recorded)
        kernels->step_record(t->step.on[d], forward, t);
    st_step_shape shape = kernels->step_load(t->step.on[d], sequences, t->work.count);
    if (recorded)
        kernels->step_run(t->step.on[d], forward, t);
    else
        forward(t, shape);
    rig_finish(r, r->devices[d]);
    free(sequences);
}

static void create_steps(const rig *r, trial *t) {
    t->step = steps_create(r, t->model, &t->work);
    st_step_spec spec = t->step.spec;
    spec.lanes = t->choice.lanes;
    spec.window_lanes = t->choice.window_lanes;
    spec.max_sequences = spec.max_rows; /* so that a recording has rows of padding */
    for (uint32_t d = ORACLE + 1; d < r->count; d++) {
        st_error error;
        r->devices[d]->kernels->step_free(t->step.on[d]);
        t->step.on[d] = r->devices[d]->kernels->step_create(r->devices[d], &spec, &error);
        cr_assert_not_null(t->step.on[d], "%s", error.message);
    }
}

static void create_pool(rig *r, trial *t) {
    const geometry *model = t->model;
    uint32_t lanes = t->choice.lanes, pages = lanes * t->work.blocks;
    t->tables = st_alloc(pages, sizeof *t->tables);
    for (uint32_t i = 0; i < pages; i++) {
        uint32_t lane = i / t->work.blocks, entry = i % t->work.blocks;
        t->tables[i] = t->work.tables[entry] * lanes + (lane + entry) % lanes;
    }
    st_kv_cache *layout = &t->pool.layout;
    *layout = st_kv_cache_layout(model->kv_dtype, pages, model->block_tokens, POOL_LAYERS,
                                 model->kv_heads, model->head_dim);
    layout->layer_stride = layout->block_stride;
    layout->block_stride = st_kv_block_bytes(layout) + layout->head_stride;
    if (model->head_dim == 512) /* Gemma 4's pages are whole pairs of its narrower heads only. */
        layout->block_stride -= layout->head_stride / 2;
    size_t width = model->head_dim + (model->kv_dtype == ST_KV_FP8);
    t->pool.memory = mirror_create(
        r, "cache", r->dtype, pages * layout->block_stride / sizeof(uint16_t) / width, width, 0);
}

static void fill_token(rig *r, kv_pool *pool, uint32_t page, uint32_t token) {
    const st_kv_cache *layout = &pool->layout;
    uint8_t *bytes = pool->memory.start;
    for (uint32_t i = 0; i < 2 * layout->kv_heads; i++) {
        size_t pair = st_kv_pair_offset(layout, page, POOL_LAYER, i / 2);
        size_t row = pair + st_kv_row_offset(layout, i % 2, token);
        if (layout->dtype != ST_KV_FP8) {
            mirror_randomize(r, &pool->memory, row / 2, layout->head_dim, 1);
            continue;
        }
        bytes[pair + st_kv_exponent_offset(layout, i % 2, token)] = 4 * (20 - 9);
        for (uint32_t dim = 0; dim < layout->head_dim; dim++)
            bytes[row + dim] = st_e4m3_code(ST_E4M3_MAX * rig_signed(r));
    }
}

static void fill_kept_blocks(rig *r, trial *t) {
    uint32_t size = t->model->block_tokens;
    for (const st_batch_sequence *q = t->work.sequences; q < t->work.sequences + t->work.count;
         q++) {
        uint32_t kept =
            in_window_lane(t) ? st_first_kept_block(q->cached, t->model->window, size) : 0;
        for (uint32_t position = kept * size; position < q->cached + q->rows; position++)
            fill_token(r, &t->pool, table_of(t, q, t->choice.lane)[position / size],
                       position % size);
    }
}

static void check(rig *r, const geometry *model, lane_choice choice, const sequence_group *groups,
                  const weights *qkv) {
    rig_label(r, "lane %u of %u, heads %u/%u of %u, blocks of %u, window %u%s%s", choice.lane,
              choice.lanes, model->heads, model->kv_heads, model->head_dim, model->block_tokens,
              model->window, model->kv_dtype == ST_KV_FP8 ? ", FP8" : "",
              choice.recorded ? ", recorded" : "");
    trial t = {r, model, choice, batch_create(r, model, groups, 0), .qkv = qkv};
    create_steps(r, &t);
    create_pool(r, &t);
    size_t width = (size_t)model->heads * model->head_dim, rows = t.work.rows;
    t.in = rows_create(r, "in", r->dtype, &t.step, qkv ? model->hidden : width, rows, rows);
    t.out = rows_create(r, "out", r->dtype, &t.step, width, rows,
                        choice.recorded ? t.step.spec.max_rows : rows);
    t.out.width = model->head_dim;
    mirror_randomize(r, &t.in, 0, t.in.written, 4);
    mirror *cache = &t.pool.memory;
    if (qkv) {
        cache->written = rows * (qkv->outputs - width);
        rig_check(r, run, &t, (mirror *[]){&t.in, NULL}, (mirror *[]){&t.out, cache, NULL},
                  (tolerance){2, 8, false});
    } else {
        fill_kept_blocks(r, &t);
        rig_check(r, run, &t, (mirror *[]){&t.in, cache, NULL}, (mirror *[]){&t.out, NULL},
                  (tolerance){2, 6, .by_row = true});
    }
    mirror_free(r, &t.in);
    mirror_free(r, &t.out);
    mirror_free(r, cache);
    steps_free(r, &t.step);
    batch_free(&t.work);
    free(t.tables);
}

/* Mistral's one lane, and each of three. */
static const lane_choice CHOICES[] = {
    {1, 1, 0, false}, {3, 2, 2, false}, {3, 2, 0, false}, {3, 2, 1, false}};

static const sequence_group DECODES[] = {{2, 0, 1, 99}, {1, 255, 1, 0}, {3, 200, 1, 200}, {0}};

#define WINDOWED(heads, kv_heads, head_dim, block_tokens, keys, type)                              \
    {                                                                                              \
        64, 64, 64, heads, kv_heads, head_dim, block_tokens, NATIVE, .window = (keys),             \
                                                                     .kv_dtype = (type)            \
    }

static void attend_in_lanes(rig *r) {
    static const geometry MODELS[] = {
        WINDOWED(2, 1, 64, 16, 40, ST_KV_16_BITS),    WINDOWED(2, 1, 64, 16, 5, ST_KV_FP8),
        WINDOWED(8, 2, 64, 64, 128, ST_KV_16_BITS),   WINDOWED(8, 1, 64, 32, 128, ST_KV_FP8),
        WINDOWED(4, 2, 128, 64, 1, ST_KV_16_BITS),    WINDOWED(1, 1, 128, 16, 100, ST_KV_FP8),
        WINDOWED(2, 1, 256, 128, 200, ST_KV_16_BITS), WINDOWED(2, 1, 256, 16, 33, ST_KV_16_BITS),
        WINDOWED(3, 1, 80, 32, 65, ST_KV_FP8),        WINDOWED(1, 1, 512, 32, 50, ST_KV_16_BITS)};
    /* A GPU expands an FP8 cache for the first of these, but not for the second. */
    static const sequence_group LONG_CHUNKS[] = {
        {2, 150, 1, 200}, {1, 250, 140, 100}, {1, 0, 130, 0}, {0}};
    static const sequence_group SHORT_CHUNKS[] = {{1, 380, 1, 0}, {3, 130, 3, 300}, {0}};
    for (const geometry *model = MODELS; model < MODELS + (r->gpu ? ST_COUNT(MODELS) : 2);
         model++) {
        for (size_t i = 0; i < (r->gpu ? ST_COUNT(CHOICES) : 3); i++) {
            lane_choice choice = CHOICES[i];
            check(r, model, choice, LONG_CHUNKS, NULL);
            check(r, model, choice, SHORT_CHUNKS, NULL);
            choice.recorded = true;
            check(r, model, choice, DECODES, NULL);
        }
    }
}
EVERY_BACK_END(attend_in_lanes)

static void project_qkv_in_lanes(rig *r) {
    static const geometry MODEL = WINDOWED(2, 1, 64, 16, 40, ST_KV_16_BITS);
    static const sequence_group CHUNKS[] = {{2, 150, 1, 200}, {1, 250, 140, 100}, {0}};
    weights qkv = weights_create(r, &MODEL, QKV);
    for (size_t i = 0; i < ST_COUNT(CHOICES); i++) {
        lane_choice choice = CHOICES[i];
        check(r, &MODEL, choice, CHUNKS, &qkv);
        choice.recorded = true;
        check(r, &MODEL, choice, DECODES, &qkv);
    }
    weights_free(r, &qkv);
}
EVERY_BACK_END(project_qkv_in_lanes)
