/* Gemma 4, in the sizes that have neither embeddings for each layer nor shared keys and values.
 * Five layers in six have a window; the others have fewer and wider heads. The 26B has experts
 * beside each MLP. As published it has a vision tower, which is left out. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "models/families/shared.h"
#include "models/rope.h"

enum { FULL_ROPE, WINDOW_ROPE };

#define EXPERT_NAMES                                                                               \
    .router = "router.proj", .router_norm = "router.scale", .scales = "router.per_expert_scale",   \
    .norm = "pre_feedforward_layernorm_2", .output_norm = "post_feedforward_layernorm_2",          \
    .mlp_output_norm = "post_feedforward_layernorm_1",                                             \
    .parts = {"gate_proj", "up_proj", "down_proj"}, .gate_up_stack = "experts.gate_up_proj",       \
    .down_stack = "experts.down_proj"

/* Some quantised files name their experts as vLLM's modules do. */
static const st_tensor_names TENSORS = {
    ST_GEMMA_NAMES,
    .layer_scale = "layer_scalar",
    .experts = {{EXPERT_NAMES, .each = "experts"}, {EXPERT_NAMES, .each = "moe.experts"}},
};

static const st_llama_defaults DEFAULTS = {
    .layers = 30,
    .hidden = 2304,
    .intermediate = 9216,
    .vocabulary = 262144,
    .heads = 8,
    .kv_heads = 4,
    .head_dim = 256,
    .max_positions = 131072,
};

static const char DEFAULT_ROPES[] =
    "{\"full_attention\": {\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25}}";

static void refuse_unless_zero(st_fields *config, const char *key, double fallback,
                               const char *meaning) {
    st_json_number(st_fields_get(config, key, ST_JSON_NUMBER), &fallback);
    if (fallback != 0)
        st_fields_fail(config, "%s is %g, but %s are not supported; use Gemma 4 26B or 31B", key,
                       fallback, meaning);
}

static void refuse_unsupported(st_fields *config) {
    refuse_unless_zero(config, "hidden_size_per_layer_input", 256, "embeddings for each layer");
    refuse_unless_zero(config, "num_kv_shared_layers", 0, "layers that share keys and values");
    if (!st_str_is(st_fields_string(config, "use_bidirectional_attention", "vision"), "vision"))
        st_fields_fail(config, "use_bidirectional_attention is set for text, but only causal "
                               "attention is supported");
}

/* The window is kept even if no context is longer, since it also chooses the shape of the heads. */
static void read_layer_types(st_model *model, st_fields *config) {
    bool windowed[ST_MAX_LAYERS];
    for (uint32_t i = 0; i < model->layers; i++)
        windowed[i] = (i + 1) % 6 != 0;
    st_family_find_layer_type(model, config, "sliding_attention", windowed);
    windowed[model->layers - 1] = false; /* as transformers has it, whatever the config says */
    model->window =
        ST_MIN(st_fields_count(config, "sliding_window", 512, UINT32_MAX), model->max_positions);
    bool keys_as_values = st_fields_flag(config, "attention_k_eq_v", false);
    for (uint32_t i = 0; i < model->layers; i++) {
        st_attention_layer *attention = &model->layer[i].attention;
        attention->window = windowed[i] ? model->window : 0;
        attention->rope = windowed[i] ? WINDOW_ROPE : FULL_ROPE;
        attention->keys_as_values = keys_as_values && !windowed[i];
    }
}

/* `overrides` has an object for each layer that differs from the model, under the layer's index. */
static st_head_shape read_layer_heads(const st_model *model, st_fields *config,
                                      const st_json *overrides, uint32_t layer) {
    st_fields own = {NULL, config->error, config->failed};
    ST_JSON_FOREACH (entry, overrides)
        if (strtoul(st_json_key(entry).data, NULL, 10) == layer)
            own.object = entry;
    ST_JSON_FOREACH (member, own.object) {
        st_str key = st_json_key(member);
        if (!st_str_is(key, "head_dim") && !st_str_is(key, "num_key_value_heads"))
            st_fields_fail(&own, "per_layer_config sets %.*s, which is not supported",
                           ST_STR_ARGS(key));
    }
    st_head_shape shape = {
        st_fields_count(&own, "num_key_value_heads", model->kv_heads, ST_MAX_HEADS),
        st_fields_count(&own, "head_dim", model->head_dim, ST_MAX_HEAD_DIM)};
    config->failed = own.failed;
    return shape;
}

/* Published configs describe the full layers' heads once, and transformers saves them by layer. */
static void read_full_heads(st_model *model, st_fields *config) {
    const st_json *overrides = st_fields_get(config, "per_layer_config", ST_JSON_OBJECT);
    if (!overrides) {
        uint32_t kv_heads =
            st_fields_count(config, "num_global_key_value_heads", model->kv_heads, ST_MAX_HEADS);
        model->full_heads = (st_head_shape){
            st_fields_flag(config, "attention_k_eq_v", false) ? kv_heads : model->kv_heads,
            st_fields_count(config, "global_head_dim", 512, ST_MAX_HEAD_DIM)};
        return;
    }
    model->full_heads = read_layer_heads(model, config, overrides, model->layers - 1);
    for (uint32_t i = 0; i < model->layers; i++) {
        st_head_shape own = read_layer_heads(model, config, overrides, i);
        st_head_shape usual = st_layer_heads(model, &model->layer[i]);
        if (own.kv_heads != usual.kv_heads || own.head_dim != usual.head_dim)
            st_fields_fail(config,
                           "per_layer_config gives layer %u other heads than the layers of its "
                           "type, which is not supported",
                           i);
    }
}

static void read_ropes(st_model *model, st_fields *config) {
    if (st_fields_get(config, "rope_scaling", ST_JSON_OBJECT))
        st_fields_fail(config, "rope_scaling is not supported in Gemma 4; use rope_parameters");
    const st_json *by_type = st_fields_get(config, "rope_parameters", ST_JSON_OBJECT);
    st_json *implied = NULL;
    if (!by_type)
        by_type = implied =
            st_json_parse(st_str_from(DEFAULT_ROPES), (st_json_options){0}, config->error);
    st_rope_read_one(model, &model->ropes[FULL_ROPE], config,
                     (st_rope_source){.key = "rope_parameters.full_attention",
                                      .settings = st_json_get(by_type, "full_attention"),
                                      .theta = 1e6,
                                      .head_dim = model->full_heads.head_dim});
    st_rope_read_one(model, &model->ropes[WINDOW_ROPE], config,
                     (st_rope_source){.key = "rope_parameters.sliding_attention",
                                      .settings = st_json_get(by_type, "sliding_attention"),
                                      .theta = 1e4,
                                      .head_dim = model->head_dim});
    st_json_free(implied);
}

static void read_experts(st_model *model, st_fields *config, st_mlp_layer *mlp) {
    st_experts_shape *experts = &model->experts;
    experts->count = st_fields_count(config, "num_experts", 0, ST_MAX_EXPERTS);
    experts->per_token = st_fields_count(config, "top_k_experts", 0,
                                         ST_MIN(experts->count, ST_MAX_EXPERTS_PER_TOKEN));
    experts->width = st_fields_count(config, "moe_intermediate_size", 0, ST_MAX_WIDTH);
    if (mlp->activation != ST_ACTIVATION_GELU_TANH)
        st_fields_fail(config, "with experts, hidden_activation must be gelu_pytorch_tanh");
    mlp->beside_experts = true;
    mlp->gate = ST_GATE_GELU_TANH;
}

static void read_config(st_model *model, st_fields *config) {
    st_family_read_llama_shape(model, config, DEFAULTS);
    refuse_unsupported(config);
    st_layer layer = st_family_read_gemma(model, config);
    layer.attention.scale = 1;
    layer.attention.value_norm = layer.scaled = true;
    if (st_fields_flag(config, "enable_moe_block", false))
        read_experts(model, config, &layer.mlp);
    if (st_json_get(config->object, "final_logit_softcapping"))
        model->ends.logit_cap = (float)st_fields_positive(config, "final_logit_softcapping", 0);
    if (st_json_get(config->object, "final_logit_softcapping") && !isnormal(model->ends.logit_cap))
        st_fields_fail(config, "final_logit_softcapping is outside the range of fp32");
    st_family_set_layers(model, layer);
    read_layer_types(model, config);
    read_full_heads(model, config);
    read_ropes(model, config);
}

const st_family ST_FAMILY_GEMMA4 = {"gemma4", "Gemma4ForConditionalGeneration", &TENSORS,
                                    read_config};
const st_family ST_FAMILY_GEMMA4_TEXT = {"gemma4_text", "Gemma4ForCausalLM", &TENSORS, read_config};
