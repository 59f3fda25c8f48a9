#include "tests/kernels/fixtures.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SPARE_BLOCKS = 3, SPARE_ROWS = 3 };

typedef struct {
    uint32_t inputs, parts[3];
} layer_shape;

static layer_shape shape_of(const geometry *model, layer_kind kind) {
    uint32_t queries = model->heads * model->head_dim, keys = model->kv_heads * model->head_dim;
    const layer_shape shapes[] = {
        [QKV] = {model->hidden, {queries, keys, keys}},
        [ATTENTION_OUT] = {queries, {model->hidden}},
        [GATE_UP] = {model->hidden, {model->intermediate, model->intermediate}},
        [DOWN] = {model->intermediate, {model->hidden}},
        [HEAD] = {model->hidden, {model->vocabulary}},
        [UP] = {model->hidden, {model->intermediate}},
        [NORM] = {model->hidden, {0}},
        [POSITIONS] = {model->hidden, {POSITION_ROWS}},
    };
    return shapes[kind];
}

uint64_t weights_count(const geometry *model, layer_kind kind) {
    layer_shape shape = shape_of(model, kind);
    return (uint64_t)shape.inputs * (shape.parts[0] + shape.parts[1] + shape.parts[2]);
}

static st_tensor make_tensor(rig *r, const geometry *model, uint32_t rows, uint32_t columns,
                             float mean, float spread) {
    if (model->source == DUMMY)
        return (st_tensor){
            NULL, r->dtype, rows, columns, {rig_below(r, UINT32_MAX), mean, spread, 0, 0}};
    st_dtype other = r->dtype == ST_DTYPE_BF16 ? ST_DTYPE_FP16 : ST_DTYPE_BF16;
    const st_dtype types[] = {[NATIVE] = r->dtype, [OTHER_16_BITS] = other, [FP32] = ST_DTYPE_FP32};
    return rig_tensor(r, types[model->source], rows, columns, mean, spread);
}

bool may_use_fp8_cores(const rig *r, weight_form form, uint32_t rows) {
    return form.format == ST_WEIGHT_FP8 && rows > 32 &&
           strcmp(r->devices[r->count - 1]->backend, "cuda-sm90") == 0;
}

void allocations_free(allocations *memory) {
    for (size_t i = 0; i < memory->count; i++)
        free(memory->items[i]);
    free((void *)memory->items);
}

static void *keep(allocations *memory, void *allocation) {
    ST_PUSH(memory, allocation);
    return allocation;
}

static const uint32_t *shuffled_inputs(rig *r, uint32_t count, allocations *memory) {
    uint32_t *inputs = keep(memory, st_alloc(count, sizeof *inputs));
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = rig_below(r, i + 1);
        inputs[i] = inputs[other];
        inputs[other] = i;
    }
    return inputs;
}

st_weight weight_in_form(rig *r, weight_form form, st_tensor source, allocations *memory) {
    st_weight weight = st_weight_plain(source);
    if (form.format == ST_WEIGHT_PLAIN)
        return weight;
    weight.format = form.format;
    weight.group_rows = form.group_rows;
    weight.group_columns = form.group_columns ? form.group_columns : source.columns;
    weight.scale_type = form.scale_type;
    weight.global_scale = form.scale_type == ST_SCALE_E4M3 ? 3e-4F : 1;
    weight.column_inputs = form.shuffled ? shuffled_inputs(r, source.columns, memory) : NULL;
    if (!source.data)
        return weight;
    keep(memory, st_weight_quantize(&weight));
    size_t groups = (size_t)st_weight_scale_rows(&weight) * st_weight_scale_columns(&weight);
    uint8_t *zeros = form.zeros ? keep(memory, st_alloc(groups, 1)) : NULL;
    for (size_t i = 0; i < groups; i++) {
        const float changes[] = {1, 0.5F, 0.25F, form.scale_type == ST_SCALE_E8M0 ? 1 : -1};
        st_scale_store(form.scale_type, (void *)weight.scales, i,
                       st_scale_load(form.scale_type, weight.scales, i) * changes[rig_below(r, 4)]);
        if (zeros)
            zeros[i] = (uint8_t)(6 + rig_below(r, 5));
    }
    weight.zeros = zeros;
    return weight;
}

static void make_norms(rig *r, const geometry *model, layer_kind kind, st_matrix_spec *spec) {
    spec->norm = make_tensor(r, model, 1, model->hidden, 1, 0.5F);
    if (model->form.format == ST_WEIGHT_FP8) {
        tensor_free(&spec->norm);
        spec->norm = rig_tensor(r, r->dtype, 1, model->hidden, 0, 0);
        for (size_t i = 0; i < model->hidden; i++)
            st_dtype_store(r->dtype, (void *)spec->norm.data, i, exact_gain(i));
    }
    spec->norm_centered = model->layer_norms;
    if (model->layer_norms && model->biased)
        spec->norm_bias = make_tensor(r, model, 1, model->hidden, 0, 0.5F);
    if (model->head_norms && kind == QKV) {
        spec->query_norm = make_tensor(r, model, 1, model->head_dim, 0.7F, 0.3F);
        spec->key_norm = make_tensor(r, model, 1, model->head_dim, 0.7F, 0.3F);
    }
    if (model->value_norm && kind == QKV)
        spec->value_norm = make_tensor(r, model, 1, model->head_dim, 0.7F, 0.3F);
}

weights weights_create(rig *r, const geometry *model, layer_kind kind) {
    layer_shape shape = shape_of(model, kind);
    weights matrix = {.inputs = shape.inputs};
    allocations memory = {0};
    st_matrix_spec spec = {.norm_epsilon = 1e-5F,
                           .viewed = model->viewed,
                           .embedding = kind == POSITIONS || (kind == HEAD && model->tied)};
    for (uint32_t i = 0; i < 3 && shape.parts[i] > 0; i++, spec.part_count++) {
        float spread = sqrtf(3 / (float)shape.inputs);
        st_tensor source = make_tensor(r, model, shape.parts[i], shape.inputs, 0, spread);
        spec.parts[i] = weight_in_form(r, model->form, source, &memory);
        spec.parts[i].column_inputs = spec.parts[0].column_inputs;
        if (model->biased && kind != POSITIONS)
            spec.biases[i] = make_tensor(r, model, 1, shape.parts[i], 0, 0.5F);
        matrix.outputs += shape.parts[i];
    }
    if (is_normed(kind))
        make_norms(r, model, kind, &spec);
    for (uint32_t d = 0; d < r->count; d++) {
        st_error error;
        spec.only_reader = model->only_reader ? model->only_reader[d] : NULL;
        matrix.on[d] = r->devices[d]->kernels->matrix_create(r->devices[d], &spec, &error);
        cr_assert_not_null(matrix.on[d], "%s", error.message);
    }
    for (uint32_t i = 0; i < spec.part_count; i++) {
        tensor_free(&spec.parts[i].source);
        tensor_free(&spec.biases[i]);
    }
    allocations_free(&memory);
    tensor_free(&spec.norm);
    tensor_free(&spec.norm_bias);
    tensor_free(&spec.query_norm);
    tensor_free(&spec.key_norm);
    tensor_free(&spec.value_norm);
    return matrix;
}

void weights_free(const rig *r, weights *matrix) {
    for (uint32_t d = 0; d < r->count; d++)
        r->devices[d]->kernels->matrix_free(r->devices[d], matrix->on[d]);
}

static void deal_tokens_and_blocks(rig *r, const geometry *model, batch *work,
                                   uint32_t first_block) {
    int32_t *tokens = work->tokens = st_alloc(work->rows, sizeof *tokens);
    uint32_t *table = work->tables = st_alloc(work->blocks, sizeof *table);
    for (uint32_t i = 0; i < work->rows; i++)
        tokens[i] = (int32_t)rig_below(r, model->vocabulary);
    /* The first sequence always starts in the pool's last block. */
    table[0] = first_block + work->blocks - 1;
    for (uint32_t i = 1; i < work->blocks; i++) {
        uint32_t other = 1 + rig_below(r, i);
        table[i] = table[other];
        table[other] = first_block + i - 1;
    }
    for (st_batch_sequence *q = work->sequences; q < work->sequences + work->count; q++) {
        q->tokens = tokens;
        q->blocks = table;
        tokens += q->rows;
        table += ST_CEIL_DIV(q->cached + q->rows, model->block_tokens);
    }
}

batch batch_create(rig *r, const geometry *model, const sequence_group *groups,
                   uint32_t first_block) {
    batch work = {.blocks = SPARE_BLOCKS};
    ST_VECTOR(st_batch_sequence) sequences = {0};
    for (const sequence_group *group = groups; group->count > 0; group++) {
        for (uint32_t i = 0; i < group->count; i++) {
            uint32_t cached = group->cached + rig_below(r, group->spread + 1), rows = group->rows;
            ST_PUSH(&sequences, (st_batch_sequence){cached, rows, 1, .slot = work.count});
            work.count++;
            work.rows += rows;
            work.longest = ST_MAX(work.longest, cached + rows);
            work.blocks += ST_CEIL_DIV(cached + rows, model->block_tokens);
            work.scores += (uint64_t)rows * (2 * cached + rows + 1) / 2;
        }
    }
    work.sequences = sequences.items;
    deal_tokens_and_blocks(r, model, &work, first_block);
    return work;
}

void batch_free(batch *work) {
    free(work->sequences);
    free(work->tokens);
    free(work->tables);
}

static st_rope_spec make_rope(const geometry *model, uint32_t dims, float base) {
    float *frequencies = st_alloc(dims / 2 + 1, sizeof *frequencies);
    for (uint32_t i = 0; i < dims / 2; i++)
        frequencies[i] = powf(base, -2 * (float)i / (float)dims);
    return (st_rope_spec){frequencies, dims, model->biased ? 1.125F : 1};
}

steps steps_create(const rig *r, const geometry *model, const batch *work) {
    uint32_t rope = model->rotated_dims ? 1 : 0;
    steps step = {.attention = {POOL_LAYER,
                                rope,
                                model->scale > 0 ? model->scale : 1 / sqrtf((float)model->head_dim),
                                model->window,
                                NULL,
                                {model->kv_scales[0], model->kv_scales[1]}},
                  .spec = {.max_rows = work->rows + SPARE_ROWS,
                           .max_sequences = work->count,
                           .max_outputs = work->rows + SPARE_ROWS,
                           .max_context = work->longest,
                           .experts = model->experts,
                           .hidden = model->hidden,
                           .intermediate = model->intermediate,
                           .vocabulary = model->vocabulary,
                           .heads = model->heads,
                           .kv_heads = model->kv_heads,
                           .head_dim = model->head_dim,
                           .block_tokens = model->block_tokens,
                           .ropes = {make_rope(model, model->head_dim, 10000),
                                     make_rope(model, model->rotated_dims, 500)},
                           .window = model->window,
                           .skips_first = model->skips_first}};
    if (model->wider_step) {
        step.spec.kv_heads = model->heads;
        step.spec.head_dim = 512;
        step.spec.layer_heads[model->window > 0].kv_heads = model->kv_heads;
        step.spec.layer_heads[model->window > 0].head_dim = model->head_dim;
    }
    for (uint32_t d = 0; d < r->count; d++) {
        st_error error;
        step.on[d] = r->devices[d]->kernels->step_create(r->devices[d], &step.spec, &error);
        if (!step.on[d])
            cr_assert_fail("%s: %s", r->label, error.message);
    }
    steps_load(r, &step, work->sequences, work->count);
    return step;
}

void steps_load(const rig *r, steps *step, const st_batch_sequence *sequences, uint32_t count) {
    step->padded = (st_step_shape){0};
    for (uint32_t d = 0; d < r->count; d++) {
        st_step_shape shape = r->devices[d]->kernels->step_load(step->on[d], sequences, count);
        step->padded.rows = ST_MAX(step->padded.rows, shape.rows);
        step->padded.outputs = ST_MAX(step->padded.outputs, shape.outputs);
    }
}

void steps_free(const rig *r, steps *step) {
    for (uint32_t d = 0; d < r->count; d++)
        r->devices[d]->kernels->step_free(step->on[d]);
    for (uint32_t i = 0; i < ST_MAX_ROPES; i++)
        free((void *)step->spec.ropes[i].frequencies);
}

mirror rows_create(rig *r, const char *name, st_dtype dtype, const steps *step, size_t width,
                   size_t rows, size_t padded) {
    mirror array = mirror_create(r, name, dtype, step->spec.max_rows, width, 0);
    array.written = rows * width;
    array.padded = padded * width;
    return array;
}

kv_pool pool_create(rig *r, const geometry *model, const batch *work, uint32_t first_block) {
    kv_pool pool = {.layout = st_kv_cache_layout(model->kv_dtype, first_block + work->blocks,
                                                 model->block_tokens, POOL_LAYERS, model->kv_heads,
                                                 model->head_dim)};
    pool.skipped = first_block ? st_kv_pair_offset(&pool.layout, first_block, POOL_LAYER, 0) : 0;
    size_t bytes = pool.layout.blocks * st_kv_block_bytes(&pool.layout) - pool.skipped;
    size_t width = st_kv_token_bytes(model->kv_dtype, model->head_dim) /
                   (model->kv_dtype == ST_KV_FP8 ? 2 : 4);
    pool.memory =
        mirror_create(r, "cache", r->dtype, bytes / sizeof(uint16_t) / width, width, pool.skipped);
    return pool;
}

st_kv_cache pool_on(const kv_pool *pool, uint32_t device) {
    st_kv_cache cache = pool->layout;
    cache.data = (char *)pool->memory.at[device] - pool->skipped;
    return cache;
}

uint32_t pool_far_block(const rig *r, const geometry *model) {
    for (uint32_t d = r->gpu ? 0 : 1; d < r->count; d++)
        if (r->devices[d]->kernels->memory_info(r->devices[d]).free_bytes < 6ULL << 30)
            cr_skip_test("needs 6 GiB of free memory");
    uint64_t block = 2ULL * model->block_tokens * model->head_dim * model->kv_heads * POOL_LAYERS;
    return (uint32_t)ST_CEIL_DIV(1ULL << 31, block);
}
