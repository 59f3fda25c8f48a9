/* The linear layers, and the operations on single rows.
 *
 * Products have RMS 1. Rounding a GPU's folded weights or normed inputs adds noise of about 0.45
 * roundings each, so 4 is past six standard deviations. Rounding a product of up to 4 before it is
 * rotated or added costs 4 more, and the gate multiplies all that by its other half. */
#include <math.h>

#include "tests/kernels/fixtures.h"

static const tolerance ALLOWED[] = {
    [QKV] = {2, 8},  [ATTENTION_OUT] = {2, 4}, [GATE_UP] = {5, 16},
    [DOWN] = {2, 4}, [HEAD] = {0, 4},          [UP] = {2, 8},
    [NORM] = {2, 1}, [POSITIONS] = {0, 0},
};

static const uint32_t ROWS[] = {1,   2,   7,   8,   9,   16,  17,  33,  64,  65,
                                127, 128, 129, 200, 256, 257, 300, 513, 1100};

static const geometry SMALL[] = {
    {64, 176, 512, 1, 1, 64, 16, NATIVE, .tied = true},
    {176, 72, 1003, 2, 1, 80, 32, FP32, .biased = true},
    {256, 512, 1003, 4, 2, 128, 128, OTHER_16_BITS, .biased = true, .tied = true},
    {200, 328, 264, 3, 3, 96, 64, DUMMY, .tied = false},
    {576, 1536, 2048, 9, 3, 64, 64, NATIVE, .tied = false},
};

static const geometry LAYER_NORMED[] = {
    {64, 256, 509, 1, 1, 64, 16, NATIVE, .biased = true, .tied = true, .layer_norms = true,
     .activation = ST_ACTIVATION_GELU_TANH},
    {160, 72, 264, 2, 2, 80, 32, FP32, .layer_norms = true, .activation = ST_ACTIVATION_GELU},
    {768, 1024, 1003, 2, 2, 128, 64, DUMMY, .biased = true, .layer_norms = true,
     .activation = ST_ACTIVATION_RELU},
};

/* With RMS norms, which a GPU may fold into the weights. */
static const geometry UNGATED[] = {
    {72, 200, 64, 1, 1, 64, 16, NATIVE, .activation = ST_ACTIVATION_NONE},
    {264, 512, 64, 1, 1, 64, 16, NATIVE, .biased = true, .activation = ST_ACTIVATION_RELU},
};

static const geometry HEAD_NORMED[] = {
    {64, 64, 64, 3, 1, 64, 16, NATIVE, .head_norms = true},
    {72, 64, 64, 2, 2, 80, 32, FP32, .biased = true, .head_norms = true},
    {200, 64, 64, 2, 1, 96, 128, DUMMY, .head_norms = true},
    {256, 64, 64, 4, 2, 128, 64, OTHER_16_BITS, .biased = true, .head_norms = true},
    {64, 64, 64, 2, 1, 256, 64, NATIVE, .head_norms = true, .rotated_dims = 64},
    {64, 64, 64, 2, 1, 80, 16, NATIVE, .biased = true, .rotated_dims = 32}, /* with no norms */
};

static const geometry LARGE[] = {
    {576, 1536, 49152, 9, 3, 64, 16, DUMMY, .tied = true},
    {1536, 4096, 8003, 14, 2, 64, 32, NATIVE, .biased = true},
    {4096, 14336, 16384, 32, 8, 128, 64, DUMMY, .tied = false},
};

typedef struct {
    layer_kind kind;
    const weights *matrix;
    st_activation activation;
    uint32_t rows;
    steps step;
    mirror in, out;
    kv_pool pool;
} projection;

static void project(const rig *r, uint32_t d, void *context) {
    const projection *p = context;
    const st_kernels *kernels = r->devices[d]->kernels;
    st_step *step = p->step.on[d];
    if (p->kind == QKV) {
        st_kv_cache cache = pool_on(&p->pool, d);
        kernels->project_qkv(step, p->out.at[d], &cache, &p->step.attention, p->in.at[d],
                             p->matrix->on[d]);
    } else if (p->kind == GATE_UP) {
        kernels->project_gated(step, p->out.at[d], p->in.at[d], p->matrix->on[d], p->rows);
    } else if (p->kind == UP) {
        kernels->project(step, p->out.at[d], p->in.at[d], p->matrix->on[d], p->activation, p->rows);
    } else if (p->kind == NORM) {
        kernels->normalize(step, p->out.at[d], p->matrix->on[d], p->rows);
    } else if (p->kind == POSITIONS) {
        kernels->add_positions(step, p->out.at[d], p->matrix->on[d], FIRST_POSITION);
    } else if (p->kind == HEAD) {
        kernels->project_logits(step, p->out.at[d], p->in.at[d], p->matrix->on[d], p->rows);
    } else {
        kernels->project_add(step, p->out.at[d], p->in.at[d], p->matrix->on[d], p->rows);
    }
}

/* Values that FP8 holds exactly once they have had their gains, with the largest in every group. */
static void fill_exactly(rig *r, mirror *in, size_t row, float spread, bool normed) {
    for (size_t i = 0; i < in->width; i++) {
        float code = i % 128 == row % 8
                         ? -ST_E4M3_MAX
                         : st_e4m3_value(st_e4m3_code(rintf(ST_E4M3_MAX * rig_signed(r))));
        st_dtype_store(r->dtype, in->start, row * in->width + i,
                       ldexpf(code, ilogbf(spread) - 9) / (normed ? exact_gain(i) : 1));
    }
}

/* Rows before a norm range from so small that its epsilon counts to so large that their squares
 * overflow fp16. Before a layer norm, most have a mean far outside their spread. */
static void fill_inputs(rig *r, const geometry *model, projection *p) {
    bool normed = is_normed(p->kind);
    mirror *in = p->kind == NORM ? &p->out : &p->in;
    for (size_t row = 0; row < p->rows; row++) {
        float spread = normed ? exp2f(9 * rig_signed(r)) : 1;
        float mean = normed && model->layer_norms ? 30 * spread * rig_signed(r) : 0;
        for (size_t i = row * in->width; i < (row + 1) * in->width; i++)
            st_dtype_store(r->dtype, in->start, i, mean + spread * rig_signed(r));
        if (model->form.format == ST_WEIGHT_FP8)
            fill_exactly(r, in, row, spread, normed);
    }
    if (!normed)
        mirror_randomize(r, &p->out, 0, p->out.written, 2);
}

/* A few decode rows, then a chunk that starts inside a block, then a whole prompt. */
static batch mixed_batch(rig *r, const geometry *model, uint32_t rows, uint32_t cached,
                         uint32_t first_block) {
    uint32_t decodes = ST_MIN(rows, 5), chunk = (rows - decodes + 1) / 2;
    uint32_t prompt = rows - decodes - chunk;
    sequence_group groups[] = {{1, cached, 1, 70},
                               {decodes - 1, 0, 1, 70},
                               {chunk > 0, 1, chunk, 70},
                               {prompt > 0, 0, prompt, 0},
                               {0}};
    return batch_create(r, model, groups, first_block);
}

static void check_batch(rig *r, const geometry *model, projection p, batch work,
                        uint32_t first_block) {
    uint32_t rows = p.rows = work.rows;
    uint32_t outputs = p.kind == NORM || p.kind == POSITIONS ? model->hidden : p.matrix->outputs;
    p.activation = model->activation;
    rig_label(r,
              "%u rows, %u inputs, %u outputs, heads %u/%u of %u, blocks of %u%s%s, format %d/%u",
              rows, p.matrix->inputs, outputs, model->heads, model->kv_heads, model->head_dim,
              model->block_tokens, model->biased ? ", biased" : "", model->tied ? ", tied" : "",
              model->form.format, model->form.group_columns);
    p.step = steps_create(r, model, &work);
    uint32_t width = p.kind == QKV ? model->heads * model->head_dim : outputs;
    p.in = rows_create(r, "in", r->dtype, &p.step, p.matrix->inputs, rows, rows);
    p.out = rows_create(r, "out", p.kind == HEAD ? ST_DTYPE_FP32 : r->dtype, &p.step,
                        p.kind == GATE_UP ? width / 2 : width, rows,
                        p.kind == QKV || p.kind == POSITIONS ? p.step.padded.rows : rows);
    fill_inputs(r, model, &p);
    mirror *cache = p.kind == QKV ? &p.pool.memory : NULL;
    if (cache) {
        p.pool = pool_create(r, model, &work, first_block);
        cache->written = (size_t)rows * (outputs - width);
    }
    // FP8 tensor cores keep 14 bits of a running sum, which is finer than bf16 but not than fp16.
    tolerance allowed = ALLOWED[p.kind];
    if (r->dtype == ST_DTYPE_FP16 && p.kind != HEAD && may_use_fp8_cores(r, model->form, rows))
        allowed = (tolerance){8 * allowed.relative, 8 * allowed.noise, false};
    rig_check(r, project, &p, (mirror *[]){&p.in, NULL}, (mirror *[]){&p.out, cache, NULL},
              allowed);
    if (cache)
        mirror_free(r, cache);
    mirror_free(r, &p.in);
    mirror_free(r, &p.out);
    steps_free(r, &p.step);
    batch_free(&work);
}

static void check_models(rig *r, layer_kind kind, const geometry *models, size_t count) {
    for (const geometry *model = models; model < models + count; model++) {
        /* Making a weight costs the reference about as much as using it this often. */
        const uint64_t making = 4, size = weights_count(model, kind);
        if (!rig_affords(r, size * (making + 1)))
            continue;
        weights matrix = weights_create(r, model, kind);
        for (size_t i = 0; i < ST_COUNT(ROWS) && rig_affords(r, size * (making + ROWS[i])); i++)
            check_batch(r, model, (projection){.kind = kind, .matrix = &matrix},
                        mixed_batch(r, model, ROWS[i], 0, 0), 0);
        weights_free(r, &matrix);
    }
}

static void project_qkv(rig *r) {
    check_models(r, QKV, SMALL, ST_COUNT(SMALL));
}
EVERY_BACK_END(project_qkv)

/* Gemma 4's two kinds of layer, in a step that has room for both. */
static void project_unlike_heads(rig *r) {
    static const geometry MODELS[] = {
        {32, 64, 64, 4, 2, 256, 16, .head_norms = true, .value_norm = true, .wider_step = true},
        {32, 64, 64, 2, 1, 512, 64, .head_norms = true, .value_norm = true, .wider_step = true},
        {32, 64, 64, 3, 1, 512, 16, .biased = true, .rotated_dims = 72},
        {32, 64, 64, 9, 3, 80, 16, .head_norms = true, .value_norm = true, .rotated_dims = 16},
    };
    for (const geometry *model = MODELS; model < MODELS + ST_COUNT(MODELS); model++) {
        weights matrix = weights_create(r, model, QKV);
        for (uint32_t rows = 1; rows < (r->gpu ? 1000 : 100); rows *= 24)
            check_batch(r, model, (projection){.kind = QKV, .matrix = &matrix},
                        mixed_batch(r, model, rows, 0, 0), 0);
        weights_free(r, &matrix);
    }
}
EVERY_BACK_END(project_unlike_heads)

static void project_add(rig *r) {
    check_models(r, ATTENTION_OUT, SMALL, ST_COUNT(SMALL));
    check_models(r, DOWN, SMALL, ST_COUNT(SMALL));
}
EVERY_BACK_END(project_add)

static void project_gated(rig *r) {
    check_models(r, GATE_UP, SMALL, ST_COUNT(SMALL));
}
EVERY_BACK_END(project_gated)

static void project_logits(rig *r) {
    check_models(r, HEAD, SMALL, ST_COUNT(SMALL));
}
EVERY_BACK_END(project_logits)

static void project_after_layer_norms(rig *r) {
    check_models(r, QKV, LAYER_NORMED, ST_COUNT(LAYER_NORMED));
    check_models(r, UP, LAYER_NORMED, ST_COUNT(LAYER_NORMED));
    check_models(r, HEAD, LAYER_NORMED, ST_COUNT(LAYER_NORMED));
}
EVERY_BACK_END(project_after_layer_norms)

static void project_ungated(rig *r) {
    check_models(r, UP, UNGATED, ST_COUNT(UNGATED));
}
EVERY_BACK_END(project_ungated)

static void project_qkv_with_head_norms(rig *r) {
    check_models(r, QKV, HEAD_NORMED, ST_COUNT(HEAD_NORMED));
}
EVERY_BACK_END(project_qkv_with_head_norms)

static void normalize(rig *r) {
    check_models(r, NORM, LAYER_NORMED, r->gpu ? ST_COUNT(LAYER_NORMED) : 2);
    check_models(r, NORM, UNGATED, 1);
}
EVERY_BACK_END(normalize)

static void add_positions(rig *r) {
    check_models(r, POSITIONS, LAYER_NORMED, ST_COUNT(LAYER_NORMED));
}
EVERY_BACK_END(add_positions)

static void check_rows(rig *r, layer_kind kind, const geometry *model, const uint32_t *rows) {
    weights matrix = weights_create(r, model, kind);
    for (; *rows > 0; rows++)
        check_batch(r, model, (projection){.kind = kind, .matrix = &matrix},
                    mixed_batch(r, model, *rows, 0, 0), 0);
    weights_free(r, &matrix);
}

/* The race check is too slow for the lists above. These take each kernel through shared memory:
 * with so many inputs that Hopper splits them and goes round its rings, and with few. */
static void project_split_briefly(rig *r) {
    static const geometry WIDE = {3648, 64, 130, 1, 1, 64, 16, DUMMY, .biased = true};
    static const geometry DEEP = {136, 3648, 64, 1, 1, 64, 16, DUMMY, .tied = false};
    check_rows(r, QKV, &WIDE, (uint32_t[]){7, 128, 0});
    check_rows(r, GATE_UP, &WIDE, (uint32_t[]){16, 64, 0});
    check_rows(r, HEAD, &WIDE, (uint32_t[]){17, 0});
    check_rows(r, DOWN, &DEEP, (uint32_t[]){32, 127, 0});
}
BOTH_TIERS(project_split_briefly)

static void project_briefly(rig *r) {
    for (layer_kind kind = QKV; kind <= HEAD; kind++)
        check_rows(r, kind, &SMALL[0], (uint32_t[]){17, 128, 129, 0});
    check_rows(r, UP, &LAYER_NORMED[0], (uint32_t[]){9, 0});
    check_rows(r, QKV, &HEAD_NORMED[0], (uint32_t[]){9, 0});
}
BOTH_TIERS(project_briefly)

/* Hopper takes many rows in a kernel of its own only when its tiles fill the card. These fill 132
 * multiprocessors, with few inputs so that they are quick. An odd number of 128 rows leaves a block
 * of the last cluster idle, and over 2,048 rows go in two bands. */
typedef struct {
    layer_kind kind;
    uint32_t rows;
    geometry model;
} full_card;

#define FULL_QKV(rows, inputs, heads, kv_heads, head_dim, bias)                                    \
    {                                                                                              \
        QKV, rows, {                                                                               \
            inputs, 64, 64, heads, kv_heads, head_dim, 64, NATIVE, .biased = (bias)                \
        }                                                                                          \
    }
#define FULL_GATED(rows, inputs, tiles, tile, bias)                                                \
    {                                                                                              \
        GATE_UP, rows, {                                                                           \
            inputs, (tiles) * (tile), 64, 1, 1, 64, 64, NATIVE, .biased = (bias)                   \
        }                                                                                          \
    }

static const full_card ONE_WAVE[] = {
    FULL_QKV(2100, 64, 20, 4, 64, true), FULL_QKV(2100, 72, 12, 1, 128, false),
    FULL_GATED(2100, 64, 7, 128, false), FULL_GATED(2100, 72, 7, 112, true),
    FULL_GATED(2100, 64, 7, 96, false),
};

static const full_card MORE_WAVES[] = {
    FULL_QKV(2300, 264, 42, 7, 64, false), FULL_QKV(2300, 200, 26, 1, 128, true),
    FULL_QKV(250, 128, 96, 12, 128, true), FULL_QKV(768, 264, 60, 12, 64, false),
    FULL_GATED(2300, 264, 14, 128, true),  FULL_GATED(2300, 136, 14, 112, false),
    FULL_GATED(2300, 264, 14, 96, true),   FULL_GATED(250, 200, 60, 128, false),
    FULL_GATED(129, 264, 60, 112, true),   FULL_GATED(4200, 128, 15, 96, false),
};

static void check_full_cards(rig *r, const full_card *cases, size_t count) {
    for (const full_card *c = cases; c < cases + count; c++)
        check_rows(r, c->kind, &c->model, (uint32_t[]){c->rows, 0});
}

static void one_wave(rig *r) {
    check_full_cards(r, ONE_WAVE, ST_COUNT(ONE_WAVE));
}

static void more_waves(rig *r) {
    check_full_cards(r, MORE_WAVES, ST_COUNT(MORE_WAVES));
}

Test(cuda_sm90, project_many_rows) {
    rig_run(CUDA_SM90, one_wave);
}

static void one_wave_in_fp8(rig *r) {
    for (size_t i = 0; i < ST_COUNT(ONE_WAVE); i++) {
        full_card fp8 = ONE_WAVE[i];
        fp8.model.hidden += 512 * (i % 2);
        fp8.model.form = (weight_form)FORM(FP8, 1, 0, FP32);
        check_full_cards(r, &fp8, 1);
    }
}

Test(cuda_sm90, project_many_rows_in_fp8) {
    rig_run(CUDA_SM90, one_wave_in_fp8);
}

static void round_the_ring(rig *r) {
    static const full_card DEEP = FULL_GATED(250, 328, 53, 96, false);
    check_full_cards(r, &DEEP, 1);
}

Test(cuda_sm90, project_many_rows_briefly) {
    rig_run(CUDA_SM90, round_the_ring);
}

Test(cuda_sm90, project_many_rows_large) {
    rig_run(CUDA_SM90, more_waves);
}

static void check_layers(rig *r, const geometry *models, size_t count) {
    for (layer_kind kind = QKV; kind <= HEAD; kind++)
        for (const geometry *model = models; model < models + count; model++)
            if (r->gpu)
                check_models(r, kind, model, 1);
            else
                check_rows(r, kind, model, (uint32_t[]){1, 9, 0});
}

static void project_fp8(rig *r) {
    static const geometry MODELS[] = {
        {200, 328, 1003, 2, 1, 80, 32, NATIVE, .biased = true, .form = FORM(FP8, 1, 0, FP32)},
        {576, 400, 264, 3, 1, 64, 16, DUMMY, .tied = true, .form = FORM(FP8, 1, 0, FP32)},
        {256, 128, 512, 2, 1, 128, 16, NATIVE, .head_norms = true,
         .form = FORM(FP8, 1024, 0, FP32)},
        {384, 640, 256, 2, 1, 128, 64, NATIVE, .biased = true, .form = FORM(FP8, 128, 128, FP32)},
        {320, 200, 300, 3, 1, 64, 64, NATIVE, .form = FORM(FP8, 128, 128, BF16)},
    };
    check_layers(r, MODELS, ST_COUNT(MODELS));
}
EVERY_BACK_END(project_fp8)

typedef struct {
    weights gate_up, down;
    steps step;
    mirror x, inner;
    uint32_t rows;
} mlp;

static void run_mlp(const rig *r, uint32_t d, void *context) {
    const mlp *m = context;
    const st_kernels *kernels = r->devices[d]->kernels;
    kernels->project_gated(m->step.on[d], m->inner.at[d], m->x.at[d], m->gate_up.on[d], m->rows);
    kernels->project_add(m->step.on[d], m->x.at[d], m->inner.at[d], m->down.on[d], m->rows);
}

/* Rounding to FP8 adds 2.7% of noise at the gate, the up projection and the down projection. Six
 * standard deviations of their sum are 0.3 of the RMS of the MLP's output, which is 1.1. */
static void project_for_an_only_reader(rig *r) {
    geometry model = {256, 2176, 64, 1, 1, 128, 16, NATIVE, .form = FORM(FP8, 128, 128, FP32)};
    mlp m = {.down = weights_create(r, &model, DOWN)};
    model.only_reader = m.down.on;
    m.gate_up = weights_create(r, &model, GATE_UP);
    tolerance allowed = ALLOWED[DOWN];
    allowed.noise = 0.33F / (r->dtype == ST_DTYPE_BF16 ? 0x1p-8F : 0x1p-11F);
    for (m.rows = 100; m.rows < 200; m.rows += 30) {
        rig_label(r, "%u rows", m.rows);
        batch work = batch_create(r, &model, (sequence_group[]){{1, 0, m.rows, 0}, {0}}, 0);
        m.step = steps_create(r, &model, &work);
        m.x = rows_create(r, "x", r->dtype, &m.step, model.hidden, m.rows, m.rows);
        m.inner = rows_create(r, "inner", r->dtype, &m.step, model.intermediate, m.rows, m.rows);
        mirror_randomize(r, &m.x, 0, m.x.written, 2);
        rig_check(r, run_mlp, &m, (mirror *[]){NULL}, (mirror *[]){&m.x, NULL}, allowed);
        mirror_free(r, &m.x);
        mirror_free(r, &m.inner);
        steps_free(r, &m.step);
        batch_free(&work);
    }
    weights_free(r, &m.gate_up);
    weights_free(r, &m.down);
}
BOTH_TIERS(project_for_an_only_reader)

static void project_4_bits(rig *r) {
    static const geometry MODELS[] = {
        {576, 384, 1003, 3, 1, 64, 16, NATIVE, .biased = true,
         .form = FORM(INT4, 1, 128, FP16, .zeros = true)},
        {192, 320, 264, 2, 2, 96, 32, NATIVE, .form = FORM(INT4, 1, 64, BF16, .shuffled = true)},
        {200, 72, 64, 1, 1, 128, 16, DUMMY, .layer_norms = true, .form = FORM(INT4, 1, 0, FP16)},
        {272, 592, 520, 2, 1, 128, 64, NATIVE, .form = FORM(FP4, 1, 16, E4M3)},
        {288, 160, 130, 2, 1, 64, 64, NATIVE, .tied = true, .form = FORM(FP4, 1, 32, E8M0)},
    };
    check_layers(r, MODELS, ST_COUNT(MODELS));
}
EVERY_BACK_END(project_4_bits)

static void check_deep_codes(rig *r, const weight_form *forms, size_t count, const uint32_t *rows) {
    for (const weight_form *form = forms; form < forms + count; form++) {
        geometry model = {3712, 128, 130, 1, 1, 128, 16, NATIVE, .form = *form};
        check_rows(r, QKV, &model, rows);
        check_rows(r, GATE_UP, &model, rows);
        model.hidden = 256, model.intermediate = 14336;
        check_rows(r, DOWN, &model, rows);
    }
}

static const weight_form FORMS[] = {
    FORM(FP8, 128, 128, FP32), FORM(INT4, 1, 128, FP16, .zeros = true),
    FORM(FP8, 1, 0, FP32),     FORM(INT4, 1, 32, BF16),
    FORM(FP4, 1, 16, E4M3),    FORM(FP4, 1, 32, E8M0),
};

static void project_codes_large(rig *r) {
    check_deep_codes(r, FORMS, ST_COUNT(FORMS), (uint32_t[]){1, 3, 16, 31, 64, 128, 258, 1102, 0});
}
BOTH_TIERS(project_codes_large)

static void project_codes_briefly(rig *r) {
    check_deep_codes(r, FORMS, 2, (uint32_t[]){2, 7, 100, 0});
}
BOTH_TIERS(project_codes_briefly)

static void project_qkv_large(rig *r) {
    check_models(r, QKV, LARGE + 1, ST_COUNT(LARGE) - 1);
}
EVERY_BACK_END(project_qkv_large)

static void project_add_large(rig *r) {
    check_models(r, ATTENTION_OUT, LARGE + 1, ST_COUNT(LARGE) - 1);
    check_models(r, DOWN, LARGE + 1, ST_COUNT(LARGE) - 1);
}
EVERY_BACK_END(project_add_large)

static void project_gated_large(rig *r) {
    check_models(r, GATE_UP, LARGE, ST_COUNT(LARGE));
}
EVERY_BACK_END(project_gated_large)

static void project_logits_large(rig *r) {
    static const geometry NARROW = {64, 64, 49152, 1, 1, 64, 16, NATIVE, .tied = false};
    check_models(r, HEAD, r->gpu ? LARGE : &NARROW, r->gpu ? ST_COUNT(LARGE) : 1);
}
EVERY_BACK_END(project_logits_large)

static void check_far_qkv(rig *r, const geometry *model, uint32_t cached, uint32_t first_block) {
    static const uint32_t FAR_ROWS[] = {7, 300};
    weights matrix = weights_create(r, model, QKV);
    for (size_t i = 0; i < ST_COUNT(FAR_ROWS); i++)
        if (rig_affords(r, weights_count(model, QKV) * FAR_ROWS[i]))
            check_batch(r, model, (projection){.kind = QKV, .matrix = &matrix},
                        mixed_batch(r, model, FAR_ROWS[i], cached, first_block), first_block);
    weights_free(r, &matrix);
}

static void project_qkv_at_long_positions(rig *r) {
    check_far_qkv(r, &SMALL[0], 20000, 0);
}
EVERY_BACK_END(project_qkv_at_long_positions)

static void project_qkv_past_2_31_elements_large(rig *r) {
    check_far_qkv(r, &SMALL[2], 0, pool_far_block(r, &SMALL[2]));
}
EVERY_BACK_END(project_qkv_past_2_31_elements_large)

typedef struct {
    weights table;
    steps step;
    mirror x, gathered;
} lookup;

static void embed_and_gather_once(const rig *r, uint32_t d, void *context) {
    const lookup *l = context;
    st_device *device = r->devices[d];
    st_error error;
    st_sampler *sampler = NULL;
    if (device->kernels->sampler_create)
        sampler = device->kernels->sampler_create(device, 1, l->table.outputs, &error);
    device->kernels->embed(l->step.on[d], l->x.at[d], l->table.on[d], 1, sampler);
    device->kernels->gather_outputs(l->step.on[d], l->gathered.at[d], l->x.at[d], l->table.inputs);
    if (sampler)
        device->kernels->sampler_free(sampler);
}

static void check_lookup(rig *r, const geometry *model, lookup *l, uint32_t rows) {
    rig_label(r, "%u rows of %u from %u", rows, model->hidden, model->vocabulary);
    batch work = mixed_batch(r, model, rows, 0, 0);
    uint32_t outputs = 0;
    for (uint32_t i = 0; i < work.count; i++)
        outputs += work.sequences[i].outputs = rig_below(r, work.sequences[i].rows + 1);
    work.tokens[0] = (int32_t)model->vocabulary - 1;
    l->step = steps_create(r, model, &work);
    l->x = rows_create(r, "x", r->dtype, &l->step, model->hidden, rows, l->step.padded.rows);
    l->gathered = rows_create(r, "gathered", r->dtype, &l->step, model->hidden, outputs,
                              l->step.padded.outputs);
    rig_check(r, embed_and_gather_once, l, (mirror *[]){NULL},
              (mirror *[]){&l->x, &l->gathered, NULL}, (tolerance){0});
    mirror_free(r, &l->x);
    mirror_free(r, &l->gathered);
    steps_free(r, &l->step);
    batch_free(&work);
}

/* Exact, so it also shows that every back end converts and invents the same weights. */
static void embed_and_gather(rig *r) {
    for (size_t i = 0; i < ST_COUNT(SMALL); i++) {
        geometry model = SMALL[i];
        model.tied = true;
        lookup l = {.table = weights_create(r, &model, HEAD)};
        for (size_t j = i % 3; j < ST_COUNT(ROWS); j += 3)
            check_lookup(r, &model, &l, ROWS[j]);
        weights_free(r, &l.table);
    }
}
EVERY_BACK_END(embed_and_gather)

/* Widths that CUDA refuses. */
static void odd_widths(rig *r) {
    static const geometry ODD[] = {{64, 172, 77, 8, 4, 8, 16, FP32, .tied = true},
                                   {30, 13, 5, 3, 1, 10, 32, NATIVE, .biased = true,
                                    .layer_norms = true, .head_norms = true,
                                    .activation = ST_ACTIVATION_GELU}};
    for (layer_kind kind = QKV; kind < LAYER_KINDS; kind++)
        check_models(r, kind, ODD, ST_COUNT(ODD));
}

Test(cpu, projections_of_odd_widths) {
    rig_run(CPU, odd_widths);
}
