/* What holds for every family: choosing one, and the refusals, type and end tokens that they share.
 */
#include "models/model.h"

#include <strings.h>

#include "models/families/family.h"
#include "models/folder.h"

static const st_family *const FAMILIES[] = {&ST_FAMILY_LLAMA};

static const st_family *choose_family(st_fields *config) {
    const char *types[ST_COUNT(FAMILIES)];
    for (size_t i = 0; i < ST_COUNT(FAMILIES); i++)
        types[i] = FAMILIES[i]->model_type;
    st_str type = st_fields_string(config, "model_type", NULL);
    const st_family *family = FAMILIES[ST_FIELDS_CHOOSE(config, "model_type", type, types)];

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
    double window = model->max_positions;
    st_json_number(st_fields_get(config, "sliding_window", ST_JSON_NUMBER), &window);
    if (st_fields_flag(config, "use_sliding_window", true) && window < model->max_positions)
        st_fields_fail(config,
                       "sliding_window is %g, but only full attention is supported; to serve "
                       "contexts within the window, lower max_position_embeddings to it",
                       window);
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
    check_attention(model, config);
    model->dtype = read_dtype(config);
    read_eos_tokens(model, config);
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
    *model = (st_model){0};
    return read_file(model, folder, "config.json", read_config, error) &&
           (!st_folder_has(folder, GENERATION) ||
            read_file(model, folder, GENERATION, read_eos_tokens, error));
}

uint64_t st_model_weight_bytes(const st_model *model) {
    uint64_t hidden = model->hidden, inner = model->intermediate;
    uint64_t queries = (uint64_t)model->heads * model->head_dim;
    uint64_t qkv = queries + 2ULL * model->kv_heads * model->head_dim;
    uint64_t layer = hidden * (2 + qkv + queries + 3 * inner) + model->qkv_bias * qkv +
                     model->output_bias * hidden + model->mlp_bias * (2 * inner + hidden);
    uint64_t tables = hidden * model->vocabulary * (model->tied_embeddings ? 1 : 2);
    return (model->layers * layer + tables + hidden) * sizeof(uint16_t);
}

uint64_t st_model_kv_bytes_per_token(const st_model *model) {
    return 2ULL * model->layers * model->kv_heads * model->head_dim * sizeof(uint16_t);
}
