#include <math.h>
#include <string.h>

#include "models/weights/mixer.h"
#include "models/weights/norm.h"

/* One number, or 0 if the checkpoint has none or one for each head. The names are those of
 * ModelOpt, of compressed-tensors, and of older files with one scale for both. */
static float bind_kv_scale(st_binder *b, const char *projection, const char *suffix) {
    const char *attention = st_binder_name(b, "%.*s", (int)strcspn(projection, "."), projection);
    st_stored_tensor *stored = st_binder_find(b, projection, suffix);
    stored = stored ? stored : st_binder_find(b, attention, suffix);
    stored = stored ? stored : st_binder_find(b, attention, ".kv_scale");
    st_binder_skip(b, attention, ".q_scale");
    if (!stored)
        return 0;
    stored->used = true;
    if (!stored->supported || stored->bytes.length != st_dtype_bytes(stored->dtype))
        return 0;
    float scale = st_dtype_load(stored->dtype, stored->bytes.data, 0);
    if (!isfinite(scale) || scale < 0)
        st_binder_fail(
            b, "%s is %g, but a scale must be finite and not negative; quantise the model again",
            stored->name, scale);
    return scale;
}

static void bind_qkv(st_binder *b, const st_layer *layer, st_linear_weights qkv[3]) {
    const st_model *m = b->model;
    const st_tensor_names *names = m->family->tensors;
    st_head_shape shape = st_layer_heads(m, layer);
    uint32_t queries = m->heads * shape.head_dim, keys = shape.kv_heads * shape.head_dim;
    const char *const modules[] = {names->query, names->key, names->value};
    st_linear_need need = {.module = names->qkv,
                           .outputs = 3 * queries,
                           .inputs = m->hidden * (1 + layer->attention.reads_two_streams),
                           .scheme = layer->schemes[ST_LINEAR_QUERY],
                           .bias = layer->attention.qkv_bias,
                           .transposed = names->transposed,
                           .gain = 1};
    if (names->qkv && b->store) {
        st_linear_weights all = st_bind_linear(b, need);
        for (uint32_t i = 0; i < 3; i++)
            qkv[i] = st_linear_outputs(b, all, (st_range){i * queries, queries});
        return;
    }
    for (uint32_t i = 0; i < 3; i++) {
        need.module = modules[i];
        need.outputs = i > 0 ? keys : layer->attention.output_gate ? 2 * queries : queries;
        need.scheme = layer->schemes[ST_LINEAR_QUERY + i];
        qkv[i] = i == 2 && layer->attention.keys_as_values ? qkv[1] : st_bind_linear(b, need);
    }
}

st_attention_weights st_bind_attention(st_binder *b, const st_layer *layer, const st_slice *slice,
                                       float share) {
    const st_model *m = b->model;
    const st_tensor_names *names = m->family->tensors;
    uint32_t dim = st_layer_heads(m, layer).head_dim;
    st_range queries = st_range_scaled(slice->heads, dim);
    st_range keys = st_range_scaled(st_slice_layer_heads(slice, m, layer), dim);
    st_linear_weights qkv[3], gate = {0};
    bind_qkv(b, layer, qkv);
    if (layer->attention.output_gate) { /* each head's query is followed by its gate */
        gate = st_linear_outputs(b, st_linear_bands(b, qkv[0], (st_bands){dim, dim, 2 * dim}),
                                 queries);
        qkv[0] = st_linear_bands(b, qkv[0], (st_bands){0, dim, 2 * dim});
    }
    st_attention_weights own = {.query = st_linear_outputs(b, qkv[0], queries),
                                .key = st_linear_outputs(b, qkv[1], keys),
                                .value = st_linear_outputs(b, qkv[2], keys),
                                .output_gate = gate};
    st_linear_join(b, (st_weight *[]){&own.query.weight, &own.key.weight, &own.value.weight}, 3);
    if (layer->attention.head_norms) {
        own.query_norm = st_bind_gain(b, names->query_norm, dim);
        if (!own.query_norm.data) /* a dummy's scores are to have a deviation of 1 */
            own.query_norm = st_vector_rescaled(
                b, own.query_norm, 1 / (layer->attention.scale * sqrtf((float)dim)), 0);
        own.key_norm = st_bind_gain(b, names->key_norm, dim);
    }
    if (layer->attention.value_norm)
        own.value_norm = (st_tensor){NULL, m->dtype, 1, dim, {.mean = 1}};
    st_linear_weights output =
        st_bind_linear(b, (st_linear_need){.module = names->output,
                                           .outputs = m->hidden,
                                           .inputs = m->heads * dim,
                                           .scheme = layer->schemes[ST_LINEAR_OUTPUT],
                                           .bias = layer->attention.output_bias,
                                           .transposed = names->transposed,
                                           .gain = share});
    own.output = st_linear_inputs(b, output, queries, slice);
    if (layer->attention.sinks)
        own.sinks = st_tensor_columns(st_bind_vector(b, names->sinks, "", m->heads, 0, 1),
                                      slice->heads.first, slice->heads.count, NULL);
    if (b->store && names->key) {
        own.kv_scales[0] = bind_kv_scale(b, names->key, ".k_scale");
        own.kv_scales[1] = bind_kv_scale(b, names->value, ".v_scale");
    }
    return own;
}
