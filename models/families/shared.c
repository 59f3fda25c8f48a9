#include "models/families/shared.h"

#include "base/memory.h"
#include "models/rope.h"

const st_tensor_names ST_LLAMA_TENSORS = {
    .prefix = "model.",
    .embedding = "embed_tokens",
    .layers = "layers",
    .final_norm = "norm",
    .head = "lm_head",
    .attention_norm = "input_layernorm",
    .query = "self_attn.q_proj",
    .key = "self_attn.k_proj",
    .value = "self_attn.v_proj",
    .query_norm = "self_attn.q_norm",
    .key_norm = "self_attn.k_norm",
    .output = "self_attn.o_proj",
    .mlp_norm = "post_attention_layernorm",
    .gate = "mlp.gate_proj",
    .up = "mlp.up_proj",
    .down = "mlp.down_proj",
};

static void read_llama_shape(st_model *model, st_fields *config, st_llama_defaults defaults) {
    model->layers = st_fields_count(config, "num_hidden_layers", 32, ST_MAX_LAYERS);
    model->hidden = st_fields_count(config, "hidden_size", 4096, ST_MAX_WIDTH);
    model->intermediate =
        st_fields_count(config, "intermediate_size", defaults.intermediate, ST_MAX_WIDTH);
    model->vocabulary =
        st_fields_count(config, "vocab_size", defaults.vocabulary, ST_MAX_VOCABULARY);
    model->heads = st_fields_count(config, "num_attention_heads", 32, ST_MAX_HEADS);
    if (defaults.kv_heads == 0 || st_fields_is_null(config, "num_key_value_heads"))
        defaults.kv_heads = model->heads;
    if (defaults.head_dim == 0)
        defaults.head_dim = model->hidden / model->heads;
    model->kv_heads =
        st_fields_count(config, "num_key_value_heads", defaults.kv_heads, ST_MAX_HEADS);
    model->head_dim = st_fields_count(config, "head_dim", defaults.head_dim, ST_MAX_HEAD_DIM);
    model->max_positions = st_fields_count(config, "max_position_embeddings",
                                           defaults.max_positions, ST_MAX_POSITIONS);
}

void st_family_read_llama(st_model *model, st_fields *config, st_llama_defaults defaults) {
    static const char *const ACTIVATIONS[] = {"silu", "swish"};
    read_llama_shape(model, config, defaults);
    st_rope_read(model, config, 10000);
    ST_FIELDS_CHOOSE(config, "hidden_act", st_fields_string(config, "hidden_act", "silu"),
                     ACTIVATIONS);
    model->gated = true;
    model->norm_epsilon = (float)st_fields_positive(config, "rms_norm_eps", 1e-6);
    model->tied_embeddings = st_fields_flag(config, "tie_word_embeddings", false);
}

void st_family_read_gpt(st_model *model, st_fields *config, const char *default_activation) {
    static const char KEY[] = "activation_function";
    static const struct {
        const char *name;
        st_activation activation;
    } ACTIVATIONS[] = {
        {"relu", ST_ACTIVATION_RELU},
        {"gelu", ST_ACTIVATION_GELU},
        {"gelu_new", ST_ACTIVATION_GELU_TANH},
        {"gelu_fast", ST_ACTIVATION_GELU_TANH},
        {"gelu_pytorch_tanh", ST_ACTIVATION_GELU_TANH},
    };
    st_str name = st_fields_string(config, KEY, default_activation);
    model->activation = ACTIVATIONS[ST_FIELDS_CHOOSE(config, KEY, name, ACTIVATIONS)].activation;
    model->layer_norms = model->learned_positions = true;
    model->tied_embeddings = st_fields_flag(config, "tie_word_embeddings", true);
    model->kv_heads = model->heads;
    model->head_dim = model->hidden / model->heads;
    if (model->hidden % model->heads || model->head_dim > ST_MAX_HEAD_DIM)
        st_fields_fail(config, "a width of %u does not divide into %u heads of at most %d",
                       model->hidden, model->heads, ST_MAX_HEAD_DIM);
}

uint32_t st_family_read_window(const st_model *model, st_fields *config, uint32_t fallback) {
    static const char KEY[] = "sliding_window";
    if (st_fields_is_null(config, KEY))
        return 0;
    uint32_t window = st_fields_count(config, KEY, fallback, UINT32_MAX);
    return window < model->max_positions ? window : 0;
}

void st_family_choose_windowed(st_model *model, st_fields *config, int64_t first) {
    static const char *const TYPES[] = {"full_attention", "sliding_attention"};
    const st_json *types = st_fields_get(config, "layer_types", ST_JSON_ARRAY);
    if (types && st_json_count(types) != model->layers)
        st_fields_fail(config, "layer_types has %zu entries, but there are %u layers",
                       st_json_count(types), model->layers);
    const st_json *type = st_json_first(types);
    for (uint32_t i = 0; i < model->layers; i++, type = st_json_next(type)) {
        st_str name = st_str_from(TYPES[i >= first]);
        if (type && !st_json_string(type, &name))
            st_fields_fail(config, "layer_types must hold strings");
        model->windowed[i] =
            ST_FIELDS_CHOOSE(config, "the layer type", name, TYPES) == 1 && model->window > 0;
    }
}
