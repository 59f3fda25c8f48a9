/* Mixtures of experts, in every format of weights.
 *
 * An expert's output has an RMS of about 1 and a gate in the middle, so a GPU is allowed the error
 * of a gated projection. No row is near a tie between two experts. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/kernels/fixtures.h"

static const tolerance ALLOWED = {5, 16, false};

typedef struct {
    const char *name;
    uint32_t hidden;
    st_experts_shape shape;
    uint32_t first_held, held; /* with a `first_held`, the output replaces the input */
    weight_form form;
    bool dummy;
    bool like_gpt_oss; /* biases, and a clamped gate that reaches its limit */
    bool like_gemma;   /* a router with its own gain, scales, and a GELU gate */
    bool of_all, shared_gate;
    float favour; /* added to the last expert's logit */
} mixture_case;

static const mixture_case PLAIN[] = {
    {"narrow", 72, {8, 2, 40, 0}, 0, 8, .of_all = false},
    {"most experts idle", 64, {130, 1, 16, 0}, 0, 130, .of_all = true},
    {"all rows choose one", 128, {4, 1, 64, 0}, 0, 4, .favour = 20},
    {"some held", 64, {12, 3, 72, 0}, 5, 3, .like_gpt_oss = true},
    {"gated shared expert", 128, {6, 6, 24, 88}, 0, 6, .dummy = true, .shared_gate = true},
    {"shared expert like the others", 64, {20, 8, 48, 48}, 0, 20, .shared_gate = true},
    {"the same, ungated and with biases", 64, {6, 2, 72, 72}, 1, 3, .like_gpt_oss = true},
    {"shared expert", 64, {4, 2, 64, 32}, 2, 2, .of_all = true},
};

static const mixture_case QUANTIZED[] = {
    {"FP8 rows", 72, {4, 2, 40, 0}, 0, 4, .form = FORM(FP8, 1, 0, FP32)},
    {"FP8 blocks", 256, {3, 2, 136, 0}, 0, 3, .form = FORM(FP8, 128, 128, FP32), .dummy = true},
    {"INT4", 128, {4, 2, 64, 0}, 1, 3, .form = FORM(INT4, 1, 32, BF16)},
    {"INT4 with zeros", 192, {3, 1, 128, 0}, 0, 3, .form = FORM(INT4, 1, 128, FP16, .zeros = true)},
    {"act-order", 64, {3, 2, 96, 0}, 0, 3, .form = FORM(INT4, 1, 32, FP16, .shuffled = true)},
    {"NVFP4", 80, {4, 2, 48, 16}, 0, 4, .form = FORM(FP4, 1, 16, E4M3), .shared_gate = true},
    {"MXFP4", 96, {4, 2, 160, 0}, 0, 4, .form = FORM(FP4, 1, 32, E8M0), .like_gpt_oss = true},
};

typedef struct {
    rig *rig;
    const mixture_case *shape;
    allocations memory;
    st_experts_spec spec;
    st_experts *on[MAX_DEVICES];
    steps step;
    mirror x;
    uint32_t rows;
} mixture;

static void *keep(mixture *m, const void *memory) {
    ST_PUSH(&m->memory, (void *)memory);
    return (void *)memory;
}

static st_tensor random_tensor(mixture *m, uint32_t rows, uint32_t columns, float mean,
                               float spread) {
    st_tensor tensor = rig_tensor(m->rig, m->rig->dtype, rows, columns, mean, spread);
    keep(m, tensor.data);
    return tensor;
}

static st_weight random_weight(mixture *m, uint32_t rows, uint32_t columns, float gain) {
    float spread = gain * sqrtf(3 / (float)columns);
    st_tensor dummy = {
        NULL, m->rig->dtype, rows, columns, {rig_below(m->rig, UINT32_MAX), 0, spread, 0, 0}};
    return weight_in_form(m->rig, m->shape->form,
                          m->shape->dummy ? dummy : random_tensor(m, rows, columns, 0, spread),
                          &m->memory);
}

static st_expert_weights random_expert(mixture *m, uint32_t width) {
    uint32_t hidden = m->shape->hidden;
    st_expert_weights expert = {.gate = random_weight(m, width, hidden, 1)};
    expert.up = random_weight(m, width, hidden, 1);
    expert.up.column_inputs = expert.gate.column_inputs;
    expert.down = random_weight(m, hidden, width, m->shape->like_gpt_oss ? 0.06F : 1);
    if (m->shape->like_gpt_oss) {
        expert.gate_bias = random_tensor(m, 1, width, 0, 9);
        expert.up_bias = random_tensor(m, 1, width, 0, 9);
        expert.down_bias = random_tensor(m, 1, hidden, 0, 0.5F);
    }
    return expert;
}

static void describe(mixture *m) {
    const mixture_case *c = m->shape;
    st_expert_weights *experts = keep(m, st_alloc(c->held, sizeof *experts));
    for (uint32_t i = 0; i < c->held; i++)
        experts[i] = random_expert(m, c->shape.width);
    float spread = sqrtf(3 / (float)c->hidden);
    m->spec = (st_experts_spec){.norm_epsilon = 1e-5F,
                                .per_token = c->shape.per_token,
                                .router_kind = c->of_all ? ST_ROUTER_SOFTMAX_OF_ALL
                                                         : ST_ROUTER_SOFTMAX_OF_CHOSEN,
                                .gate = c->like_gpt_oss ? ST_GATE_CLAMPED : ST_GATE_SILU,
                                .experts = experts,
                                .first_expert = c->first_held,
                                .expert_count = c->held};
    m->spec.norm = random_tensor(m, 1, c->hidden, 1, 0.5F);
    m->spec.router = random_tensor(m, c->shape.count, c->hidden, 0, spread);
    if (c->like_gpt_oss || c->favour > 0)
        m->spec.router_bias = random_tensor(m, 1, c->shape.count, 0, 0.5F);
    if (c->favour > 0)
        st_dtype_store(m->rig->dtype, (void *)m->spec.router_bias.data, c->shape.count - 1,
                       c->favour);
    if (c->like_gemma) {
        m->spec.gate = ST_GATE_GELU_TANH;
        m->spec.router_norm = random_tensor(m, 1, c->hidden, 0, 2);
        // None is above 1, since check_rows derives its bound from the size of the output.
        m->spec.expert_scales = random_tensor(m, 1, c->shape.count, 0.75F, 0.25F);
    }
    if (c->shape.shared_width > 0)
        m->spec.shared = random_expert(m, c->shape.shared_width);
    if (c->shared_gate)
        m->spec.shared_gate = random_tensor(m, 1, c->hidden, 0, spread);
}

static int descending(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a < b) - (a > b);
}

/* Between the logits of the last expert that a row chooses and the first that it does not. */
static float margin_of(const mixture *m, size_t row) {
    const st_experts_spec *spec = &m->spec;
    size_t hidden = spec->router.columns, count = spec->router.rows;
    float logits[ST_MAX_EXPERTS] = {0}, squares = 0;
    for (size_t i = 0; i < hidden; i++) {
        float x = st_dtype_load(m->rig->dtype, m->x.start, row * hidden + i);
        squares += x * x;
        x *= st_tensor_value(spec->router_norm.rows ? &spec->router_norm : &spec->norm, i);
        for (size_t e = 0; e < count; e++)
            logits[e] += x * st_tensor_value(&spec->router, e * hidden + i);
    }
    for (size_t e = 0; e < count; e++)
        logits[e] = logits[e] / sqrtf(squares / (float)hidden) +
                    (spec->router_bias.rows ? st_tensor_value(&spec->router_bias, e) : 0);
    qsort(logits, count, sizeof *logits, descending);
    return count > spec->per_token ? logits[spec->per_token - 1] - logits[spec->per_token] : 1;
}

static void mix(const rig *r, uint32_t d, void *context) {
    const mixture *m = context;
    r->devices[d]->kernels->experts->run(m->step.on[d], m->x.at[d], m->on[d],
                                         m->shape->first_held == 0, m->rows);
}

/* The CPU gives a row the same bits alone as among the others. */
static void check_rows_alone(const mixture *m, uint32_t d) {
    st_device *device = m->rig->devices[d];
    size_t row_bytes = m->x.width * sizeof(uint16_t), bytes = m->rows * row_bytes;
    char *together = st_copy(m->x.at[d], bytes, 1);
    mirror_upload(m->rig, &m->x, d);
    for (size_t row = 0; row < m->rows; row++)
        device->kernels->experts->run(m->step.on[d], (char *)m->x.at[d] + row * row_bytes, m->on[d],
                                      m->shape->first_held == 0, 1);
    rig_finish(m->rig, device);
    rig_expect_same(m->rig, device, "rows run alone", m->x.at[d], together, bytes);
    free(together);
}

static void check_usage(const mixture *m, const st_experts_usage *before) {
    const rig *r = m->rig;
    uint64_t expected = 0;
    for (uint32_t d = 0; d < r->count; d++) {
        st_experts_usage usage = r->devices[d]->kernels->experts->usage(r->devices[d], m->on[d]);
        uint64_t runs = usage.runs - before[d].runs,
                 read = usage.experts_read - before[d].experts_read;
        expected = d == ORACLE ? read : expected;
        if (runs == 0 || read != expected * runs)
            rig_fail(r, r->devices[d], "%d runs read %d experts, not %d each", (int)runs, (int)read,
                     (int)expected);
    }
}

static void check_rows(mixture *m, uint32_t rows) {
    rig *r = m->rig;
    geometry model = {m->shape->hidden, 0, 64, 1, 1, 64, 16, .experts = m->shape->shape};
    rig_label(r, "%s, %u rows", m->shape->name, rows);
    batch work = batch_create(r, &model, (sequence_group[]){{1, 0, rows, 0}, {0}}, 0);
    m->rows = rows;
    m->step = steps_create(r, &model, &work);
    m->x = rows_create(r, "x", r->dtype, &m->step, model.hidden, rows, rows);
    for (size_t row = 0; row < rows; row++)
        do
            mirror_randomize(r, &m->x, row * model.hidden, model.hidden, 2);
        while (margin_of(m, row) < 0.05F);
    st_experts_usage before[MAX_DEVICES] = {0};
    for (uint32_t d = 0; d < r->count; d++)
        before[d] = r->devices[d]->kernels->experts->usage(r->devices[d], m->on[d]);
    // Rounding to FP8 adds 2.7% of noise at the gate, the up projection and the down projection.
    // Six standard deviations of their sum are 0.3 of the RMS of the layer's output, which is below
    // 0.4. A shared expert adds an output whose RMS is 0.6.
    float rms = hypotf(0.4F, m->shape->shape.shared_width > 0 ? 0.6F : 0);
    tolerance allowed = ALLOWED;
    if (may_use_fp8_cores(r, m->shape->form, rows))
        allowed.noise = 0.3F * rms / (r->dtype == ST_DTYPE_BF16 ? 0x1p-8F : 0x1p-11F);
    rig_check(r, mix, m, (mirror *[]){NULL}, (mirror *[]){&m->x, NULL}, allowed);
    check_usage(m, before);
    for (uint32_t d = 1; !r->gpu && d < r->count; d++)
        check_rows_alone(m, d);
    mirror_free(r, &m->x);
    steps_free(r, &m->step);
    batch_free(&work);
}

static void check_cases(rig *r, const mixture_case *cases, size_t count, size_t row_counts) {
    static const uint32_t ROWS[] = {1, 2, 9, 33, 200, 7, 128, 300, 1100};
    for (const mixture_case *shape = cases; shape < cases + count; shape++) {
        mixture m = {.rig = r, .shape = shape};
        describe(&m);
        for (uint32_t d = 0; d < r->count; d++) {
            st_error error;
            m.on[d] = r->devices[d]->kernels->experts->create(r->devices[d], &m.spec, &error);
            cr_assert_not_null(m.on[d], "%s: %s", shape->name, error.message);
        }
        for (size_t i = 0; i < ST_MIN(row_counts, ST_COUNT(ROWS)); i++)
            check_rows(&m, ROWS[i]);
        for (uint32_t d = 0; d < r->count; d++)
            r->devices[d]->kernels->experts->free(r->devices[d], m.on[d]);
        allocations_free(&m.memory);
    }
}

static void experts(rig *r) {
    check_cases(r, PLAIN, ST_COUNT(PLAIN), r->gpu ? SIZE_MAX : 5);
}
EVERY_BACK_END(experts)

static void quantized_experts(rig *r) {
    check_cases(r, QUANTIZED, ST_COUNT(QUANTIZED), r->gpu ? SIZE_MAX : 4);
}
EVERY_BACK_END(quantized_experts)

static void scaled_experts(rig *r) {
    static const mixture_case GEMMA = {"Gemma's", 72, {8, 3, 40, 0}, 2, 6, .like_gemma = true};
    check_cases(r, &GEMMA, 1, r->gpu ? SIZE_MAX : 4);
}
EVERY_BACK_END(scaled_experts)

/* A GPU gates these in a kernel of its own, between products that each format makes differently. */
static void scaled_quantized_experts(rig *r) {
    for (size_t i = 0; i < ST_COUNT(QUANTIZED); i++) {
        mixture_case scaled = QUANTIZED[i];
        scaled.like_gemma = true;
        scaled.shape.shared_width = 0;
        scaled.shared_gate = false;
        check_cases(r, &scaled, 1, SIZE_MAX);
    }
}
BOTH_TIERS(scaled_quantized_experts)

/* Wide enough for Hopper to divide the inputs among blocks, and to go round its rings. */
static void experts_large(rig *r) {
    static const mixture_case LARGE[] = {
        {"Qwen3's widths", 2048, {16, 8, 768, 0}, 2, 3, .form = FORM(FP8, 128, 128, FP32)},
        {"gpt-oss's widths",
         2880,
         {4, 2, 2880, 0},
         1,
         1,
         .form = FORM(FP4, 1, 32, E8M0),
         .like_gpt_oss = true},
        {"Qwen3.5's widths",
         2048,
         {48, 8, 512, 512},
         0,
         40,
         .form = FORM(FP8, 128, 128, FP32),
         .dummy = true,
         .shared_gate = true},
        {"Granite's widths", 1024, {32, 8, 512, 0}, 0, 8, .dummy = true},
    };
    check_cases(r, LARGE, ST_COUNT(LARGE), SIZE_MAX);
}
BOTH_TIERS(experts_large)

/* For the race check: both routing kernels, and both sizes of tile. */
static void experts_briefly(rig *r) {
    static const mixture_case FEW = {"few", 1024, {4, 2, 64, 0},
                                     0,     4,    .form = FORM(INT4, 1, 128, FP16)};
    check_cases(r, &FEW, 1, 5);
}
BOTH_TIERS(experts_briefly)
