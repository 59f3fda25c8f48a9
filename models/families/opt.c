/* OPT. The 350M has its norms after the sums, and embeddings narrower than its layers. */
#include "models/families/shared.h"

static const st_tensor_names TENSORS = {
    .prefix = "model.",
    .embedding = "decoder.embed_tokens",
    .positions = "decoder.embed_positions",
    .project_in = "decoder.project_in",
    .layers = "decoder.layers",
    .final_norm = "decoder.final_layer_norm",
    .project_out = "decoder.project_out",
    .head = "lm_head",
    .attention_norm = "self_attn_layer_norm",
    .query = "self_attn.q_proj",
    .key = "self_attn.k_proj",
    .value = "self_attn.v_proj",
    .output = "self_attn.out_proj",
    .mlp_norm = "final_layer_norm",
    .up = "fc1",
    .down = "fc2",
};

static void read_config(st_model *model, st_fields *config) {
    model->layers = st_fields_count(config, "num_hidden_layers", 12, ST_MAX_LAYERS);
    model->hidden = st_fields_count(config, "hidden_size", 768, ST_MAX_WIDTH);
    model->embedding_width =
        st_fields_count(config, "word_embed_proj_dim", model->hidden, model->hidden);
    model->intermediate = st_fields_count(config, "ffn_dim", 3072, ST_MAX_WIDTH);
    model->vocabulary = st_fields_count(config, "vocab_size", 50272, ST_MAX_VOCABULARY);
    model->heads = st_fields_count(config, "num_attention_heads", 12, ST_MAX_HEADS);
    model->max_positions =
        st_fields_count(config, "max_position_embeddings", 2048, ST_MAX_POSITIONS);
    st_family_read_gpt(model, config, "relu");
    model->first_position = 2;
    model->norm_epsilon = 1e-5F;
    model->plain_norms = !st_fields_flag(config, "layer_norm_elementwise_affine", true);
    model->norms_after = !st_fields_flag(config, "do_layer_norm_before", true);
    model->final_norm =
        !model->norms_after && !st_fields_flag(config, "_remove_final_layer_norm", false);
    model->qkv_bias = model->output_bias = model->mlp_bias =
        st_fields_flag(config, "enable_bias", true);
}

const st_family ST_FAMILY_OPT = {"opt", "OPTForCausalLM", &TENSORS, read_config};
