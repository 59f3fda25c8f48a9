/* Llama 2 and 3, and the many models that are saved as one. */
#include "base/memory.h"
#include "models/families/family.h"
#include "models/rope.h"

static void read_shape(st_model *model, st_fields *config) {
    model->layers = st_fields_count(config, "num_hidden_layers", 32, ST_MAX_LAYERS);
    model->hidden = st_fields_count(config, "hidden_size", 4096, ST_MAX_WIDTH);
    model->intermediate = st_fields_count(config, "intermediate_size", 11008, ST_MAX_WIDTH);
    model->vocabulary = st_fields_count(config, "vocab_size", 32000, ST_MAX_VOCABULARY);
    model->heads = st_fields_count(config, "num_attention_heads", 32, ST_MAX_HEADS);
    model->kv_heads = st_fields_count(config, "num_key_value_heads", model->heads, ST_MAX_HEADS);
    model->head_dim =
        st_fields_count(config, "head_dim", model->hidden / model->heads, ST_MAX_HEAD_DIM);
    model->max_positions =
        st_fields_count(config, "max_position_embeddings", 2048, ST_MAX_POSITIONS);
}

static void read_config(st_model *model, st_fields *config) {
    static const char *const ACTIVATIONS[] = {"silu", "swish"};
    read_shape(model, config);
    st_rope_read(model, config, 10000);
    ST_FIELDS_CHOOSE(config, "hidden_act", st_fields_string(config, "hidden_act", "silu"),
                     ACTIVATIONS);
    model->norm_epsilon = (float)st_fields_positive(config, "rms_norm_eps", 1e-6);
    model->tied_embeddings = st_fields_flag(config, "tie_word_embeddings", false);
    model->qkv_bias = model->output_bias = st_fields_flag(config, "attention_bias", false);
    model->mlp_bias = st_fields_flag(config, "mlp_bias", false);
}

const st_family ST_FAMILY_LLAMA = {
    .model_type = "llama",
    .architecture = "LlamaForCausalLM",
    .tensors = {.prefix = "model.",
                .embedding = "embed_tokens",
                .layers = "layers",
                .final_norm = "norm",
                .head = "lm_head",
                .attention_norm = "input_layernorm",
                .query = "self_attn.q_proj",
                .key = "self_attn.k_proj",
                .value = "self_attn.v_proj",
                .output = "self_attn.o_proj",
                .mlp_norm = "post_attention_layernorm",
                .gate = "mlp.gate_proj",
                .up = "mlp.up_proj",
                .down = "mlp.down_proj"},
    .read_config = read_config,
};
