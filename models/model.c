/* What holds for every family: choosing one, and the refusals, type and end tokens that they share.
 */
#include "models/model.h"

#include <strings.h>

#include "models/families/family.h"
#include "models/folder.h"

static const st_family *const FAMILIES[] = {&ST_FAMILY_LLAMA, &ST_FAMILY_MISTRAL, &ST_FAMILY_QWEN2,
                                            &ST_FAMILY_QWEN3, &ST_FAMILY_OPT,     &ST_FAMILY_GPT2};

static bool has_experts(const st_fields *config) {
    static const char *const KEYS[] = {"num_experts", "num_local_experts", "n_routed_experts"};
    for (size_t i = 0; i < ST_COUNT(KEYS); i++)
        if (st_json_get(config->object, KEYS[i]))
            return true;
    return false;
}

static const st_family *choose_family(st_fields *config) {
    const char *types[ST_COUNT(FAMILIES)];
    for (size_t i = 0; i < ST_COUNT(FAMILIES); i++)
        types[i] = FAMILIES[i]->model_type;
    st_str type = st_fields_string(config, "model_type", NULL);
    const char *what = has_experts(config) ? "a mixture of experts: model_type" : "model_type";
    const st_family *family = FAMILIES[ST_FIELDS_CHOOSE(config, what, type, types)];

    /* The bare model has the same weights; one with another head does not generate text. */
    st_str stated = st_str_from(family->architecture);
    st_json_string(st_json_first(st_fields_get(config, "architectures", ST_JSON_ARRAY)), &stated);
    bool bare = stated.length > 5 && strcasecmp(stated.data + stated.length - 5, "Model") == 0 &&
                strncasecmp(stated.data, family->architecture, stated.length - 5) == 0;
    if (!bare && strcasecmp(stated.data, family->architecture) != 0)
        st_fields_fail(config, "the architecture \"%s\" is not supported; supported: %s",
                       stated.data, family->architecture);
    return family;
}

static void refuse_quantisation(st_fields *config) {
    const st_json *quantisation = st_json_get(config->object, "quantization_config");
    st_str method = ST_STR("quantization_config");
    st_json_string(st_json_get(quantisation, "quant_method"), &method);
    if (quantisation)
        st_fields_fail(config,
                       "quantised weights (%.*s) are not supported; use the model's fp32, fp16 or "
                       "bf16 original",
                       ST_STR_ARGS(method));
}

static void check_attention(const st_model *model, st_fields *config) {
    if (model->heads % model->kv_heads)
        st_fields_fail(config, "num_attention_heads is %u, not a multiple of the %u KV heads",
                       model->heads, model->kv_heads);
    if (!st_fields_flag(config, "is_causal", true))
        st_fields_fail(config, "is_causal is false, but only causal attention is supported");
}

/* Weights in fp32 take bf16, whose range holds whatever theirs does. */
static st_dtype read_dtype(st_fields *config) {
    static const char *const NAMES[] = {"bfloat16", "float16", "float32", "auto"};
    st_str name = st_fields_string(config, "torch_dtype", "auto");
    name = st_fields_string(config, "dtype", name.data);
    return ST_FIELDS_CHOOSE(config, "dtype", name, NAMES) == 1 ? ST_DTYPE_FP16 : ST_DTYPE_BF16;
}

static void add_eos_token(st_model *model, st_fields *file, const st_json *value) {
    int64_t token = -1;
    if (!st_json_integer(value, &token))
        st_fields_fail(file, "eos_token_id must be a token id or an array of them");
    if (token < 0 || token >= model->vocabulary) /* the model can never give it */
        return;
    for (uint32_t i = 0; i < model->eos_count; i++)
        if (model->eos_tokens[i] == token)
            return;
    if (model->eos_count < ST_MAX_EOS_TOKENS)
        model->eos_tokens[model->eos_count++] = (int32_t)token;
    else
        st_fields_fail(file, "eos_token_id has more than %d ids; remove some", ST_MAX_EOS_TOKENS);
}

static void read_eos_tokens(st_model *model, st_fields *file) {
    const st_json *stated = st_json_get(file->object, "eos_token_id");
    if (st_json_type_of(stated) == ST_JSON_ARRAY) {
        ST_JSON_FOREACH (token, stated)
            add_eos_token(model, file, token);
    } else if (stated) {
        add_eos_token(model, file, stated);
    }
}

static void read_config(st_model *model, st_fields *config) {
    model->family = choose_family(config);
    refuse_quantisation(config);
    model->family->read_config(model, config);
    if (model->embedding_width == 0)
        model->embedding_width = model->hidden;
    check_attention(model, config);
    model->dtype = read_dtype(config);
    read_eos_tokens(model, config);
}

static float read_setting(st_fields *file, const char *key, float fallback, double most) {
    double value = fallback;
    st_json_number(st_fields_get(file, key, ST_JSON_NUMBER), &value);
    if (value >= 0 && value <= most)
        return (float)value;
    st_fields_fail(file, "%s is %g, but must be from 0 to %g", key, value, most);
    return fallback;
}

/* A top_p of 0 keeps the likeliest token alone, and a top_k of 0 or -1 keeps all. */
static void read_generation(st_model *model, st_fields *file) {
    st_sampling_defaults *sampling = &model->chat_sampling;
    read_eos_tokens(model, file);
    sampling->temperature = read_setting(file, "temperature", 1, 1e6);
    sampling->top_p = read_setting(file, "top_p", 1, 1);
    sampling->min_p = read_setting(file, "min_p", 0, 1);
    sampling->repetition_penalty = (float)st_fields_positive(file, "repetition_penalty", 1);
    double top_k = 0;
    st_json_number(st_fields_get(file, "top_k", ST_JSON_NUMBER), &top_k);
    if (top_k > 0)
        sampling->top_k = st_fields_count(file, "top_k", 0, INT32_MAX);
    if (!st_fields_flag(file, "do_sample", true) || sampling->top_p == 0) {
        sampling->temperature = 0;
        sampling->top_p = 1;
    }
}

static bool read_file(st_model *model, const char *folder, const char *name,
                      void (*read)(st_model *, st_fields *), st_error *error) {
    st_json *root = st_folder_read_json(folder, name, error);
    if (!root)
        return false;
    st_fields fields = {root, error, false};
    read(model, &fields);
    if (fields.failed)
        st_error_prefix(error, "%s/%s", folder, name);
    st_json_free(root);
    return !fields.failed;
}

bool st_model_read(st_model *model, const char *folder, st_error *error) {
    static const char GENERATION[] = "generation_config.json";
    *model = (st_model){.rope_magnitude = 1,
                        .final_norm = true,
                        .chat_sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1}};
    return read_file(model, folder, "config.json", read_config, error) &&
           (!st_folder_has(folder, GENERATION) ||
            read_file(model, folder, GENERATION, read_generation, error));
}

uint64_t st_model_weight_bytes(const st_model *model) {
    uint64_t hidden = model->hidden, inner = model->intermediate;
    uint64_t queries = (uint64_t)model->heads * model->head_dim;
    uint64_t qkv = queries + 2ULL * model->kv_heads * model->head_dim;
    uint64_t ups = model->gated ? 2 * inner : inner, width = model->embedding_width;
    uint64_t norm = model->plain_norms ? 0 : hidden * (model->layer_norms ? 2 : 1);
    uint64_t layer = hidden * (qkv + queries + ups + inner) + 2 * norm + model->qkv_bias * qkv +
                     model->output_bias * hidden + model->mlp_bias * (ups + hidden) +
                     model->head_norms * 2ULL * model->head_dim;
    uint64_t ends =
        width * model->vocabulary * (model->tied_embeddings ? 1 : 2) +
        model->learned_positions * hidden * (model->first_position + model->max_positions) +
        (width < hidden) * 2ULL * width * hidden + model->final_norm * norm;
    return (model->layers * layer + ends) * sizeof(uint16_t);
}

uint64_t st_model_kv_bytes_per_token(const st_model *model) {
    return 2ULL * model->layers * model->kv_heads * model->head_dim * sizeof(uint16_t);
}
