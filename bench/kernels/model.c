#include "bench/kernels/model.h"

#include <math.h>

#include "base/memory.h"

static st_tensor dummy(rig *r, uint32_t rows, uint32_t columns, float mean, float spread) {
    return (st_tensor){.rows = rows, .columns = columns, .dummy = {++r->seed, mean, spread, 0, 0}};
}

static st_weight weight(rig *r, st_weight form, uint32_t features, uint32_t inputs) {
    form.rows = features;
    form.columns = inputs;
    form.source = dummy(r, features, inputs, 0, sqrtf(3.0F / (float)inputs));
    form.group_columns = form.group_columns ? form.group_columns : inputs;
    form.global_scale = form.scale_type == ST_SCALE_E4M3 ? 1e-3F : 1;
    return form;
}

static st_matrix *matrix(rig *r, st_matrix_spec spec, uint32_t features, uint32_t inputs) {
    spec.part_count = 1;
    spec.parts[0] = weight(r, spec.parts[0], features, inputs);
    return need(r, r->kernels->matrix_create(r->device, &spec, &r->error));
}

static st_expert_weights expert(rig *r, st_weight form, uint32_t width) {
    st_expert_weights made = {.gate = weight(r, form, width, r->shape->hidden)};
    made.up = weight(r, form, width, r->shape->hidden);
    made.down = weight(r, form, r->shape->hidden, width);
    return made;
}

static st_experts *experts(rig *r, st_weight form) {
    const rig_shape *s = r->shape;
    st_expert_weights *all = st_alloc(s->experts.count, sizeof *all);
    for (st_expert_weights *each = all; each < all + s->experts.count; each++)
        *each = expert(r, form, s->experts.width);
    st_experts_spec spec = {.norm = dummy(r, 1, s->hidden, 1, 0.1F),
                            .norm_epsilon = 1e-5F,
                            .per_token = s->experts.per_token,
                            .experts = all,
                            .expert_count = s->experts.count};
    spec.router = dummy(r, s->experts.count, s->hidden, 0, sqrtf(3.0F / (float)s->hidden));
    if (s->experts.shared_width) {
        spec.shared = expert(r, form, s->experts.shared_width);
        spec.shared_gate = dummy(r, 1, s->hidden, 0, sqrtf(3.0F / (float)s->hidden));
    }
    if (s->like_gemma) {
        spec.gate = ST_GATE_GELU_TANH;
        spec.router_norm = spec.norm;
        spec.expert_scales = dummy(r, 1, s->experts.count, 1, 0.1F);
    }
    st_experts *made = need(r, r->kernels->experts->create(r->device, &spec, &r->error));
    free(all);
    return made;
}

static void create_attention(rig *r, layer *made, st_matrix_spec normed, st_matrix_spec plain) {
    const rig_shape *s = r->shape;
    st_kv_cache *cache = &r->caches[made->windowed];
    uint32_t width = s->heads * cache->head_dim;
    uint32_t qkv_width = width + 2 * cache->kv_heads * cache->head_dim;
    st_matrix_spec qkv = normed;
    qkv.biases[0] = dummy(r, s->qkv_bias, qkv_width, 0, 0.1F);
    qkv.query_norm = qkv.key_norm = dummy(r, s->head_norms, cache->head_dim, 1, 0.1F);
    if (s->like_gemma)
        qkv.value_norm = qkv.key_norm;
    made->qkv = matrix(r, qkv, qkv_width, s->hidden);
    made->gates = s->output_gate ? matrix(r, normed, width, s->hidden) : NULL;
    made->out = matrix(r, plain, s->hidden, width);
    made->place = cache->layers++;
}

/* Checkpoints keep the two gates in 16 bits. */
static void create_recurrent(rig *r, layer *made, st_matrix_spec normed, st_matrix_spec plain) {
    st_recurrent_shape shape = r->shape->recurrent;
    uint32_t keys = shape.key_heads * shape.key_dim, values = shape.value_heads * shape.value_dim;
    st_recurrent_spec spec = {.shape = shape, .norm_epsilon = 1e-6F};
    for (size_t i = 0; i < ST_COUNT(spec.convolution); i++)
        spec.convolution[i] = dummy(r, i < 2 ? keys : values, shape.taps, 0, 1);
    spec.log_rates = spec.time_biases = dummy(r, 1, shape.value_heads, -1, 2);
    spec.norm = dummy(r, 1, shape.value_dim, 1, 0.1F);
    made->recurrent = need(r, r->kernels->recurrent->create(r->device, &spec, &r->error));
    made->qkv = matrix(r, normed, st_recurrent_projected_width(shape), r->shape->hidden);
    normed.parts[0] = (st_weight){0};
    normed.follows_projection = true;
    made->gates = matrix(r, normed, 2 * shape.value_heads, r->shape->hidden);
    made->out = matrix(r, plain, r->shape->hidden, values);
    made->place = r->states.layers++;
}

void rig_create_weights(rig *r, st_weight form) {
    const rig_shape *s = r->shape;
    st_matrix_spec head = {.norm = dummy(r, 1, s->hidden, 1, 0.1F), .norm_epsilon = 1e-5F};
    st_matrix_spec plain = {0}, normed = head;
    if (!s->only_experts_quantized)
        plain.parts[0] = normed.parts[0] = form;
    r->norm = need(r, r->kernels->matrix_create(r->device, &head, &r->error));
    head.embedding = s->tied;
    r->layers = st_alloc(s->layers, sizeof(layer));
    for (uint32_t i = 0; i < s->layers; i++) {
        layer *each = &r->layers[i];
        bool full = s->period == 0 || (i + 1) % s->period == 0;
        each->windowed = !full && s->window > 0;
        (full || each->windowed ? create_attention : create_recurrent)(r, each, normed, plain);
        if (s->experts.count)
            each->experts = experts(r, form);
        if (s->intermediate) {
            each->gelu = s->like_gemma ? matrix(r, normed, s->intermediate, s->hidden) : NULL;
            each->down = matrix(r, plain, s->hidden, s->intermediate);
            st_matrix_spec gate_up = normed;
            gate_up.only_reader = each->gelu ? NULL : each->down;
            each->gate_up = matrix(r, gate_up, (each->gelu ? 1 : 2) * s->intermediate, s->hidden);
        }
    }
    r->head = matrix(r, head, s->vocabulary, s->hidden);
    // Rows of RMS 1 stay unlike each other through the layers, so that routers spread them.
    st_matrix_spec table = {.parts = {st_weight_plain(dummy(r, s->vocabulary, s->hidden, 0, 1.7F))},
                            .part_count = 1,
                            .embedding = true};
    r->embedding = need(r, r->kernels->matrix_create(r->device, &table, &r->error));
}

double rig_experts_read(rig *r) {
    st_experts_usage before = r->usage, now = {0};
    for (uint32_t i = 0; i < r->shape->layers && r->layers[i].experts; i++) {
        st_experts_usage usage = r->kernels->experts->usage(r->device, r->layers[i].experts);
        now.runs += usage.runs;
        now.experts_read += usage.experts_read;
    }
    r->usage = now;
    return (double)(now.experts_read - before.experts_read) /
           (double)ST_MAX(now.runs - before.runs, 1);
}

static void run_attention(const rig *r, const layer *each, uint32_t rows) {
    const st_kernels *k = r->kernels;
    const st_kv_cache *cache = &r->caches[each->windowed];
    st_attention_spec attention = {.layer = each->place,
                                   .rope = cache->head_dim != r->shape->head_dim,
                                   .scale = 1 / sqrtf((float)cache->head_dim),
                                   .window = each->windowed ? r->shape->window : 0};
    if (r->stages & STAGE_QKV)
        k->project_qkv(r->step, r->queries, cache, &attention, r->x, each->qkv);
    if (r->stages & STAGE_ATTEND)
        k->attend(r->step, r->heads, r->queries, cache, &attention);
    if (r->stages & STAGE_OUT && each->gates) {
        k->project(r->step, r->queries, r->x, each->gates, ST_ACTIVATION_NONE, rows);
        k->combine(r->step, r->heads, r->queries, ST_COMBINE_SIGMOID, rows,
                   r->shape->heads * cache->head_dim);
    }
}

static void run_recurrent(const rig *r, const layer *each, uint32_t rows) {
    const st_kernels *k = r->kernels;
    if (r->stages & STAGE_QKV) {
        k->project(r->step, r->queries, r->x, each->qkv, ST_ACTIVATION_NONE, rows);
        k->project_logits(r->step, r->gates, r->x, each->gates, rows);
    }
    if (r->stages & STAGE_RECUR)
        k->recurrent->run(r->step, r->heads, r->queries, r->gates, &r->states, each->place,
                          each->recurrent);
}

static void add_normed(const rig *r, void *to, void *branch, uint32_t rows) {
    r->kernels->normalize(r->step, branch, r->norm, rows);
    r->kernels->combine(r->step, to, branch, ST_COMBINE_ADD, rows, r->shape->hidden);
}

/* The operations that engine/model/ queues for the rest of such a layer. */
static void finish_like_gemma(const rig *r, const layer *each, uint32_t rows) {
    const st_kernels *k = r->kernels;
    if (r->stages & STAGE_OUT) {
        k->project(r->step, r->branch, r->heads, each->out, ST_ACTIVATION_NONE, rows);
        add_normed(r, r->x, r->branch, rows);
    }
    if (!(r->stages & (STAGE_GATED | STAGE_DOWN)))
        return;
    k->project(r->step, r->gated, r->x, each->gelu, ST_ACTIVATION_GELU_TANH, rows);
    k->project(r->step, r->branch, r->x, each->gate_up, ST_ACTIVATION_NONE, rows);
    k->combine(r->step, r->gated, r->branch, ST_COMBINE_MULTIPLY, rows, r->shape->intermediate);
    k->project(r->step, r->branch, r->gated, each->down, ST_ACTIVATION_NONE, rows);
    k->normalize(r->step, r->branch, r->norm, rows);
    k->combine(r->step, r->last, r->x, ST_COMBINE_COPY, rows, r->shape->hidden);
    k->experts->run(r->step, r->last, each->experts, false, rows);
    add_normed(r, r->branch, r->last, rows);
    add_normed(r, r->x, r->branch, rows);
    k->scale(r->step, r->x, 0.99F, rows, r->shape->hidden);
}

static void finish_layer(const rig *r, const layer *each, uint32_t rows) {
    const st_kernels *k = r->kernels;
    if (r->stages & STAGE_OUT)
        k->project_add(r->step, r->x, r->heads, each->out, rows);
    if (each->experts) {
        if (r->stages & (STAGE_GATED | STAGE_DOWN))
            k->experts->run(r->step, r->x, each->experts, true, rows);
        return;
    }
    if (r->stages & STAGE_GATED)
        k->project_gated(r->step, r->gated, r->x, each->gate_up, rows);
    if (r->stages & STAGE_DOWN)
        k->project_add(r->step, r->x, r->gated, each->down, rows);
}

void rig_forward(void *context, st_step_shape shape) {
    rig *r = context;
    const st_kernels *k = r->kernels;
    if (r->stages & (STAGE_OUT | STAGE_DOWN))
        k->embed(r->step, r->x, r->embedding, 1, r->sampler);
    for (const layer *each = r->layers; each < r->layers + r->shape->layers; each++) {
        (each->recurrent ? run_recurrent : run_attention)(r, each, shape.rows);
        (r->shape->like_gemma ? finish_like_gemma : finish_layer)(r, each, shape.rows);
    }
    if (!(r->stages & STAGE_LOGITS))
        return;
    if (shape.outputs < shape.rows)
        k->gather_outputs(r->step, r->last, r->x, r->shape->hidden);
    k->project_logits(r->step, r->logits, shape.outputs < shape.rows ? r->last : r->x, r->head,
                      shape.outputs);
    if (r->shape->like_gemma)
        k->cap_logits(r->step, r->logits, 30, shape.outputs, r->shape->vocabulary);
}
