/* Gated delta nets. Some sequences are taken through random steps: chunks of any length in any
 * company, drafts that are then rejected, moves to other pages, and restarts from snapshots. Every
 * output must agree with the reference, which knows nothing of steps. On the CPU every output and
 * the last state must also have the bits that one whole step gives. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/fixtures.h"
#include "tests/kernels/reference.h"

enum { MOST_SEQUENCES = 3, LISTS = 3, PLACES = 2, PLACE = 1, BLOCK_TOKENS = 16, POISON = 0xFF };

typedef struct {
    st_recurrent_shape shape;
    uint32_t page_rows, sequences, tokens, schedules;
    bool decodes; /* most steps have one row of a sequence */
} recurrent_case;

typedef struct {
    st_tensor projected, gates;
    double *expected, *matrices;
    /* What one whole step gives on the device in hand. */
    uint16_t *whole_out;
    float *whole_state;

    uint32_t cached, snapshot_at; /* the second is 0 until there is a snapshot */
    const uint32_t *state, *own, *spare, *snapshot;
} sequence;

typedef struct {
    rig *r;
    recurrent_case given;
    st_recurrent_spec spec;
    sequence sequences[MOST_SEQUENCES];
    size_t in_width, gate_width, out_width, state_floats, pool_bytes;
    uint32_t state_pages, *pages, *blocks;
    int32_t *tokens;

    st_device *device;
    st_step *step;
    st_recurrent *layer;
    st_kv_cache states;
    void *projected, *gates, *out;
    uint32_t lags; /* how often a step left a matrix behind */
} fixture;

/* One sequence's part in a step. The last `wrong` rows are drafts that will be rejected. */
typedef struct {
    sequence *of;
    st_batch_sequence batch;
    uint32_t wrong;
} entry;

static void *device_memory(const fixture *f, size_t bytes) {
    st_error error;
    void *memory = f->device->kernels->alloc(f->device, bytes, &error);
    cr_assert_not_null(memory, "%s", error.message);
    return memory;
}

static void *downloaded(const fixture *f, const void *memory, size_t bytes) {
    void *copy = st_alloc(bytes, 1);
    f->device->kernels->download(f->device, copy, memory, bytes);
    rig_finish(f->r, f->device);
    return copy;
}

/* A wrong row is another token's. */
static void upload_rows(const fixture *f, void *to, const st_tensor *from, const entry *e,
                        size_t row) {
    size_t bytes = from->columns * st_dtype_bytes(from->dtype);
    for (uint32_t i = 0; i < e->batch.rows; i++) {
        size_t token = (e->batch.cached + i + (i + e->wrong >= e->batch.rows ? 5 : 0)) % from->rows;
        f->device->kernels->upload(f->device, (char *)to + (row + i) * bytes,
                                   (const char *)from->data + token * bytes, bytes);
    }
}

static void forward(void *context, st_step_shape shape) {
    (void)shape;
    const fixture *f = context;
    f->device->kernels->recurrent->run(f->step, f->out, f->projected, f->gates, &f->states, PLACE,
                                       f->layer);
}

/* Returns the outputs, to be freed. Every row needs logits, so a GPU replays the small steps. */
static uint16_t *run_step(const fixture *f, const entry *entries, uint32_t count) {
    const st_kernels *kernels = f->device->kernels;
    st_batch_sequence step[MOST_SEQUENCES];
    size_t rows = 0;
    for (uint32_t i = 0; i < count; rows += entries[i++].batch.rows) {
        step[i] = entries[i].batch;
        step[i].outputs = step[i].rows;
        step[i].tokens = f->tokens;
        step[i].blocks = f->blocks;
        upload_rows(f, f->projected, &entries[i].of->projected, &entries[i], rows);
        upload_rows(f, f->gates, &entries[i].of->gates, &entries[i], rows);
    }
    kernels->step_load(f->step, step, count);
    kernels->step_run(f->step, forward, (void *)f);
    return downloaded(f, f->out, rows * f->out_width * sizeof(uint16_t));
}

/* Moves a state out of a copy of the pool, and leaves poison there. The result is [key
 * heads][rows]. */
static float *take_state(const fixture *f, char *pool, const uint32_t *pages) {
    st_recurrent_shape shape = f->given.shape;
    size_t row_bytes = shape.value_dim * sizeof(float), each = f->given.page_rows;
    float *state = st_alloc(f->state_floats, sizeof *state), *to = state;
    for (size_t head = 0; head < shape.key_heads; head++) {
        for (size_t row = 0; row < st_recurrent_rows(shape); row++, to += shape.value_dim) {
            char *from = pool + pages[row / each] * f->states.block_stride +
                         ((PLACE * (size_t)shape.key_heads + head) * each + row % each) * row_bytes;
            memcpy(to, from, row_bytes);
            memset(from, POISON, row_bytes);
        }
    }
    return state;
}

static void check_outputs(const fixture *f, const uint16_t *got, const double *expected,
                          size_t count) {
    double rounding = f->r->dtype == ST_DTYPE_BF16 ? 0x1p-8 : 0x1p-11;
    double relative = (f->r->gpu ? 5 : 1) * rounding, noise = f->r->gpu ? 16 * rounding : 1e-4;
    for (size_t i = 0; i < count; i++) {
        double value = st_dtype_load(f->r->dtype, got, i);
        if (!(fabs(value - expected[i]) <= relative * fabs(expected[i]) + noise)) {
            rig_fail(f->r, f->device, "out[%zu][%zu] is %g, not %g", i / f->out_width,
                     i % f->out_width, value, expected[i]);
            return;
        }
    }
}

static void check_matrices(const fixture *f, const float *state, const double *expected) {
    st_recurrent_shape shape = f->given.shape;
    size_t each = (size_t)st_recurrent_matrix_rows(shape) * shape.value_dim, wrong = 0;
    for (size_t head = 0; head < shape.key_heads;
         head++, state += f->state_floats / shape.key_heads)
        for (size_t i = 0; i < each; i++)
            wrong += !(fabs(state[i] - *expected++) <= (f->r->gpu ? 2e-2 : 1e-5));
    if (wrong > 0)
        rig_fail(f->r, f->device, "%zu values of the matrices are wrong", wrong);
}

/* As in warm-up, a step first runs on a state of garbage. It must leave no trace. */
static void run_whole(const fixture *f, sequence *s) {
    entry whole = {s, {.cached = 9, .rows = 1, .state = {s->own, s->own}}, 0};
    free(run_step(f, &whole, 1));
    whole.batch.cached = 0;
    whole.batch.rows = s->projected.rows;
    s->whole_out = run_step(f, &whole, 1);
    char *pool = downloaded(f, f->states.data, f->pool_bytes);
    s->whole_state = take_state(f, pool, s->own);
    free(pool);
    check_outputs(f, s->whole_out, s->expected, s->projected.rows * f->out_width);
    check_matrices(f, s->whole_state, s->matrices);
}

static entry plan_entry(const fixture *f, sequence *s) {
    rig *r = f->r;
    bool restarts = s->snapshot_at > 0 && rig_below(r, 12) == 0;
    if (restarts) {
        s->cached = s->snapshot_at;
        s->state = s->snapshot;
    }
    uint32_t left = s->projected.rows - s->cached;
    static const uint32_t MOST_ROWS[] = {1, 4, 4, 70};
    uint32_t most = MOST_ROWS[rig_below(r, ST_COUNT(MOST_ROWS))];
    if (f->given.decodes)
        most = rig_below(r, 4) > 0 ? 1 : ST_MIN(most, 6);
    uint32_t rows = 1 + rig_below(r, ST_MIN(left, most));
    /* A GPU's last step moves the state, so that its matrices have taken in every token. */
    if (!restarts && (rig_below(r, f->given.decodes ? 16 : 4) == 0 || (r->gpu && rows == left))) {
        const uint32_t *other = s->spare;
        s->spare = s->own;
        s->own = other;
    }
    entry e = {s, {.cached = s->cached, .rows = rows, .state = {s->state, s->own}}, 0};
    if (rows < left) {
        e.batch.state.tentative = rig_below(r, ST_MIN(rows, ST_MOST_TENTATIVE_ROWS) + 1);
        e.wrong = rig_below(r, e.batch.state.tentative + 1);
    }
    uint32_t edge = (s->cached + rows - e.batch.state.tentative) / BLOCK_TOKENS * BLOCK_TOKENS;
    if (edge > s->cached && edge < s->projected.rows && s->state != s->snapshot) {
        e.batch.state.snapshot = s->snapshot;
        e.batch.state.snapshot_at = s->snapshot_at = edge;
    }
    return e;
}

static int by_rows(const void *a, const void *b) {
    const entry *left = a, *right = b;
    if (left->batch.rows != right->batch.rows)
        return left->batch.rows < right->batch.rows ? -1 : 1;
    return (left->of > right->of) - (left->of < right->of);
}

static uint32_t first_heads_position(const fixture *f, const uint32_t *pages) {
    uint64_t offset = st_recurrent_row_offset(&f->states, pages, PLACE, 0,
                                              st_recurrent_matrix_rows(f->given.shape));
    uint32_t *copy = downloaded(f, (char *)f->states.data + offset, sizeof *copy), position = *copy;
    free(copy);
    return position;
}

/* A tentative row that was right may be run again all the same. */
static void retire(fixture *f, const entry *e, const uint16_t *out) {
    sequence *s = e->of;
    uint32_t behind = s->cached + e->batch.rows - first_heads_position(f, s->own);
    if (behind < e->batch.state.tentative || behind > ST_MOST_TENTATIVE_ROWS)
        rig_fail(f->r, f->device, "the matrices are %u rows behind", behind);
    f->lags += behind > e->batch.state.tentative;
    size_t first = s->cached * f->out_width, count = (e->batch.rows - e->wrong) * f->out_width;
    check_outputs(f, out, s->expected + first, count);
    if (!f->r->gpu)
        rig_expect_same(f->r, f->device, "outputs in steps", out, s->whole_out + first,
                        count * sizeof *out);
    uint32_t tentative = e->batch.state.tentative;
    s->cached += e->batch.rows - tentative + rig_below(f->r, tentative - e->wrong + 1);
    s->state = s->own;
}

/* False once every sequence has ended. */
static bool run_random_step(fixture *f) {
    entry entries[MOST_SEQUENCES];
    uint32_t count = 0;
    for (sequence *s = f->sequences; s < f->sequences + f->given.sequences; s++)
        if (s->cached < s->projected.rows && (count == 0 || rig_below(f->r, 3) > 0))
            entries[count++] = plan_entry(f, s);
    if (count == 0)
        return false;
    qsort(entries, count, sizeof *entries, by_rows);
    uint16_t *out = run_step(f, entries, count);
    for (size_t i = 0, row = 0; i < count; row += entries[i++].batch.rows)
        retire(f, &entries[i], out + row * f->out_width);
    free(out);
    return true;
}

static void check_pool(const fixture *f) {
    char *pool = downloaded(f, f->states.data, f->pool_bytes);
    for (const sequence *s = f->sequences; s < f->sequences + f->given.sequences; s++) {
        float *state = take_state(f, pool, s->state);
        check_matrices(f, state, s->matrices);
        if (!f->r->gpu)
            rig_expect_same(f->r, f->device, "the last state", state, s->whole_state,
                            f->state_floats * sizeof *state);
        free(state);
        free(take_state(f, pool, s->spare));
        free(take_state(f, pool, s->snapshot));
    }
    if ((uint8_t)pool[0] != POISON || memcmp(pool, pool + 1, f->pool_bytes - 1) != 0)
        rig_fail(f->r, f->device, "the pool was written outside the states");
    free(pool);
}

static void open_on(fixture *f, st_device *device) {
    const st_kernels *kernels = device->kernels;
    uint32_t rows = f->given.sequences * f->given.tokens;
    st_step_spec spec = {.max_rows = rows,
                         .max_sequences = 16,
                         .max_outputs = rows,
                         .max_context = f->given.tokens,
                         .hidden = 64,
                         .intermediate = 64,
                         .vocabulary = 64,
                         .heads = 1,
                         .kv_heads = 1,
                         .head_dim = 64,
                         .block_tokens = BLOCK_TOKENS,
                         .state_pages = f->state_pages,
                         .recurrent = f->given.shape};
    st_error error;
    f->device = device;
    f->lags = 0;
    f->step = kernels->step_create(device, &spec, &error);
    f->layer = f->step ? kernels->recurrent->create(device, &f->spec, &error) : NULL;
    cr_assert_not_null(f->layer, "%s", error.message);
    f->projected = device_memory(f, rows * f->in_width * sizeof(uint16_t));
    f->gates = device_memory(f, rows * f->gate_width * sizeof(float));
    f->out = device_memory(f, rows * f->out_width * sizeof(uint16_t));
    f->states.data = device_memory(f, f->pool_bytes);
    void *poison = memset(st_alloc(f->pool_bytes, 1), POISON, f->pool_bytes);
    kernels->upload(device, f->states.data, poison, f->pool_bytes);
    free(poison);
    kernels->step_record(f->step, forward, f);
}

static void check_device(fixture *f, st_device *device) {
    open_on(f, device);
    sequence *end = f->sequences + f->given.sequences;
    for (sequence *s = f->sequences; s < end; s++)
        run_whole(f, s);
    for (uint32_t i = 0; i < f->given.schedules; i++) {
        for (sequence *s = f->sequences; s < end; s++)
            s->cached = s->snapshot_at = 0;
        while (run_random_step(f))
            ;
        check_pool(f);
    }
    if (f->given.decodes && f->lags == 0)
        rig_fail(f->r, device, "no matrix ever lagged");
    for (sequence *s = f->sequences; s < end; s++) {
        free(s->whole_out);
        free(s->whole_state);
    }
    void *memory[] = {f->projected, f->gates, f->out, f->states.data};
    for (size_t i = 0; i < ST_COUNT(memory); i++)
        device->kernels->free(device, memory[i]);
    device->kernels->recurrent->free(device, f->layer);
    device->kernels->step_free(f->step);
}

/* Each page is in one piece, and has some bytes that no state uses. */
static void lay_out_pool(fixture *f) {
    st_recurrent_shape shape = f->given.shape;
    f->state_pages = ST_CEIL_DIV(st_recurrent_rows(shape), f->given.page_rows);
    uint32_t pages = f->given.sequences * LISTS * f->state_pages + 2;
    f->states = st_kv_cache_layout(ST_KV_16_BITS, pages, f->given.page_rows, PLACES,
                                   shape.key_heads, shape.value_dim);
    f->states.layer_stride = f->states.block_stride;
    f->states.block_stride = PLACES * f->states.layer_stride + 128;
    f->pool_bytes = pages * f->states.block_stride;
    f->pages = st_alloc(pages, sizeof *f->pages);
    for (uint32_t i = 0; i < pages; i++) {
        uint32_t other = rig_below(f->r, i + 1);
        f->pages[i] = f->pages[other];
        f->pages[other] = i;
    }
}

/* Some heads forget in a token, and some hardly at all. */
static st_recurrent_spec random_spec(rig *r, st_recurrent_shape shape) {
    st_recurrent_spec spec = {.shape = shape, .norm_epsilon = 1e-6F};
    for (size_t i = 0; i < 3; i++) {
        uint32_t rows =
            i < 2 ? shape.key_heads * shape.key_dim : shape.value_heads * shape.value_dim;
        spec.convolution[i] = rig_tensor(r, r->dtype, rows, shape.taps, 0, 1);
    }
    spec.log_rates = rig_tensor(r, ST_DTYPE_FP32, 1, shape.value_heads, -2, 4);
    spec.time_biases = rig_tensor(r, r->dtype, 1, shape.value_heads, 0, 2);
    spec.norm = rig_tensor(r, r->dtype, 1, shape.value_dim, 1, 0.5F);
    return spec;
}

static sequence random_sequence(const fixture *f, uint32_t index) {
    uint32_t tokens = f->given.tokens - 7 * index;
    const uint32_t *lists = f->pages + (size_t)index * LISTS * f->state_pages;
    sequence s = {.expected = st_alloc(tokens * f->out_width, sizeof(double)),
                  .matrices = st_alloc(f->given.shape.key_dim * f->out_width, sizeof(double)),
                  .own = lists,
                  .spare = lists + f->state_pages,
                  .snapshot = lists + 2 * (size_t)f->state_pages};
    s.projected = rig_tensor(f->r, f->r->dtype, tokens, (uint32_t)f->in_width, 0, 2);
    s.gates = rig_tensor(f->r, ST_DTYPE_FP32, tokens, (uint32_t)f->gate_width, 0, 4);
    /* Past this, a naive softplus overflows. */
    st_dtype_store(ST_DTYPE_FP32, (void *)s.gates.data, 3 * f->gate_width - 1, 100);
    reference_recur(s.expected, s.matrices, &f->spec, &s.projected, &s.gates);
    return s;
}

static void check_case(rig *r, recurrent_case given) {
    st_recurrent_shape shape = given.shape;
    rig_label(r, "%u key heads of %u, %u value heads of %u, %u taps, pages of %u rows",
              shape.key_heads, shape.key_dim, shape.value_heads, shape.value_dim, shape.taps,
              given.page_rows);
    fixture f = {.r = r,
                 .given = given,
                 .spec = random_spec(r, shape),
                 .in_width = st_recurrent_projected_width(shape),
                 .gate_width = 2 * (size_t)shape.value_heads,
                 .out_width = (size_t)shape.value_heads * shape.value_dim,
                 .state_floats =
                     (size_t)shape.key_heads * st_recurrent_rows(shape) * shape.value_dim,
                 .blocks = st_alloc(given.tokens, sizeof(uint32_t)),
                 .tokens = st_alloc(given.tokens, sizeof(int32_t))};
    lay_out_pool(&f);
    for (uint32_t i = 0; i < given.sequences; i++)
        f.sequences[i] = random_sequence(&f, i);
    for (uint32_t d = ORACLE + 1; d < r->count; d++)
        check_device(&f, r->devices[d]);
    for (sequence *s = f.sequences; s < f.sequences + given.sequences; s++) {
        tensor_free(&s->projected);
        tensor_free(&s->gates);
        free(s->expected);
        free(s->matrices);
    }
    st_tensor *tensors[] = {&f.spec.convolution[0], &f.spec.convolution[1], &f.spec.convolution[2],
                            &f.spec.log_rates,      &f.spec.time_biases,    &f.spec.norm};
    for (size_t i = 0; i < ST_COUNT(tensors); i++)
        tensor_free(tensors[i]);
    free(f.pages);
    free(f.blocks);
    free(f.tokens);
}

/* The second has Qwen3.5-27B's heads, as one rank of sixteen holds them. */
static void recurrent(rig *r) {
    uint32_t dim = r->gpu ? 128 : 32;
    check_case(r, (recurrent_case){{2, 4, dim, dim, 4}, 7, 3, 100, 2, .decodes = false});
    check_case(
        r, (recurrent_case){{1, 3, 128, 128, 4}, 10, 2, r->gpu ? 200 : 24, 1, .decodes = false});
}
EVERY_BACK_END(recurrent)

/* Groups of one value head, and of the most that a GPU takes; the least and largest pages. */
static void recurrent_groups_briefly(rig *r) {
    check_case(r, (recurrent_case){{1, 1, 128, 128, 4}, 1, 3, 150, 4, .decodes = false});
    check_case(r, (recurrent_case){{1, 16, 128, 128, 4}, 2120, 2, 50, 1, .decodes = false});
}
BOTH_TIERS(recurrent_groups_briefly)

/* A GPU's matrices lag by every count of rows, among drafts, snapshots, moves and short chunks. */
static void recurrent_decoding_briefly(rig *r) {
    check_case(r, (recurrent_case){{2, 4, 128, 128, 4}, 5, 3, 60, 2, .decodes = true});
    check_case(r, (recurrent_case){{1, 3, 128, 128, 4}, 10, 2, 40, 2, .decodes = true});
}
BOTH_TIERS(recurrent_decoding_briefly)

static void recurrent_large(rig *r) {
    check_case(r, (recurrent_case){{16, 48, 128, 128, 4}, 10, 2, 200, 1, .decodes = false});
    check_case(r, (recurrent_case){{1, 2, 128, 128, 4}, 5, 1, 8200, 1, .decodes = false});
    check_case(r, (recurrent_case){{16, 32, 128, 128, 4}, 5, 3, 40, 1, .decodes = true});
}
BOTH_TIERS(recurrent_large)

static void recurrent_odd_shapes(rig *r) {
    check_case(r, (recurrent_case){{1, 3, 5, 19, 2}, 1, 3, 70, 4, .decodes = false});
    check_case(r, (recurrent_case){{3, 3, 18, 7, 1}, 100, 2, 40, 2, .decodes = false});
    check_case(r, (recurrent_case){{1, 1, 9, 72, 7}, 3, 3, 50, 2, .decodes = false});
}
Test(cpu, recurrent_odd_shapes) {
    rig_run(CPU, recurrent_odd_shapes);
}
