#include "models/quantization/modules.h"

#define PCRE2_CODE_UNIT_WIDTH 8

#include <fnmatch.h>
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "models/families/family.h"

enum { MATCH_STEPS = 100000 };

const st_weight_scheme ST_SCHEME_FP8_ROWS = {ST_WEIGHT_FP8, 1, 0, .scale_type = ST_SCALE_FP32},
                       ST_SCHEME_NVFP4 = {ST_WEIGHT_FP4, 1, 16, .scale_type = ST_SCALE_E4M3},
                       ST_SCHEME_MXFP4 = {ST_WEIGHT_FP4, 1, 32, .scale_type = ST_SCALE_E8M0};

/* NOLINTBEGIN(readability-non-const-parameter): the schemes are written through the list */
static void add_three(st_modules *modules, const char *scope, const char *inner,
                      const char *const *names, uint8_t *schemes, bool expert) {
    for (size_t i = 0; i < 3; i++)
        if (names[i])
            ST_PUSH(&modules->list, (st_module){st_format("%s%s%s.", scope, inner, names[i]),
                                                &schemes[i], true, expert});
}

/* NOLINTEND(readability-non-const-parameter) */

static void add_one(st_modules *modules, const char *scope, const char *name, uint8_t *scheme) {
    add_three(modules, scope, "", (const char *[3]){name}, scheme, false);
}

static void add_mixer(st_modules *modules, const char *scope, st_layer *layer) {
    const st_tensor_names *names = modules->model->family->tensors;
    uint8_t *schemes = layer->schemes;
    if (layer->mixer == ST_MIXER_RECURRENT) {
        add_one(modules, scope, names->recurrent.qkv, &schemes[ST_LINEAR_QUERY]);
        add_one(modules, scope, names->recurrent.output_gate, &schemes[ST_LINEAR_OUTPUT_GATE]);
        add_one(modules, scope, names->recurrent.output, &schemes[ST_LINEAR_OUTPUT]);
        return;
    }
    const char *value = layer->attention.keys_as_values ? names->key : names->value;
    const char *const qkv[] = {names->qkv ? names->qkv : names->query,
                               names->qkv ? names->qkv : names->key,
                               names->qkv ? names->qkv : value};
    add_three(modules, scope, "", qkv, &schemes[ST_LINEAR_QUERY], false);
    add_one(modules, scope, names->output, &schemes[ST_LINEAR_OUTPUT]);
}

static void add_experts(st_modules *modules, const char *scope, const st_expert_names *names,
                        st_layer *layer) {
    char *first = names->each ? st_format("%s.0.", names->each) : NULL;
    const char *const stacks[] = {names->gate_up_stack, names->gate_up_stack, names->down_stack};
    add_three(modules, scope, first ? first : "", first ? names->parts : stacks,
              &layer->schemes[ST_LINEAR_EXPERT_GATE], true);
    free(first);
}

static void add_layer(st_modules *modules, const char *prefix, uint32_t index) {
    const st_tensor_names *names = modules->model->family->tensors;
    st_layer *layer = &modules->model->layer[index];
    char *scope = st_format(".%s%s.%u.", prefix, names->layers, index);
    add_mixer(modules, scope, layer);
    bool mixture = layer->mlp.kind == ST_MLP_EXPERTS;
    add_three(modules, scope, "", mixture ? names->experts[0].shared : names->mlp,
              &layer->schemes[ST_LINEAR_GATE], false);
    for (size_t i = 0; st_layer_has_experts(layer) && i < ST_COUNT(names->experts); i++)
        add_experts(modules, scope, &names->experts[i], layer);
    free(scope);
}

static void add_model(st_modules *modules, const char *prefix, const char *head) {
    st_model *model = modules->model;
    for (uint32_t i = 0; i < model->layers; i++)
        add_layer(modules, prefix, i);
    if (!model->tied_embeddings)
        ST_PUSH(&modules->list, (st_module){st_format(".%s.", head),
                                            &model->quantization.head_scheme, false, false});
}

st_modules st_modules_of(st_model *model, st_fields *fields) {
    const st_tensor_names *names = model->family->tensors;
    st_modules modules = {.model = model, .fields = fields};
    add_model(&modules, names->prefix, names->head);
    for (size_t i = 0; i < ST_COUNT(names->beside_vision); i++)
        if (names->beside_vision[i].prefix)
            add_model(&modules, names->beside_vision[i].prefix, names->beside_vision[i].head);
    return modules;
}

void st_modules_free(st_modules *modules) {
    for (size_t i = 0; i < modules->list.count; i++)
        free(modules->list.items[i].dotted_name);
    free(modules->list.items);
}

static bool same_scheme(st_weight_scheme a, st_weight_scheme b) {
    return a.format == b.format && a.group_rows == b.group_rows &&
           a.group_columns == b.group_columns && a.scale_type == b.scale_type &&
           a.act_order == b.act_order && a.asymmetric == b.asymmetric;
}

uint8_t st_modules_add_scheme(st_modules *modules, st_weight_scheme scheme) {
    st_quantization *all = &modules->model->quantization;
    for (uint32_t i = 0; i <= all->last_scheme; i++)
        if (same_scheme(all->schemes[i], scheme))
            return (uint8_t)i;
    if (all->last_scheme + 1 == ST_MAX_SCHEMES) {
        st_fields_fail(modules->fields, "more than %d schemes in one model are not supported",
                       ST_MAX_SCHEMES - 1);
        return ST_SCHEME_PLAIN;
    }
    all->schemes[++all->last_scheme] = scheme;
    return (uint8_t)all->last_scheme;
}

void st_modules_set_layers(st_modules *modules, uint8_t scheme) {
    for (size_t i = 0; i < modules->list.count; i++)
        if (modules->list.items[i].in_layer)
            *modules->list.items[i].scheme = scheme;
}

static st_str without_outer_dots(st_str name) {
    size_t start = name.length > 0 && name.data[0] == '.';
    size_t end = name.length - (name.length > start && name.data[name.length - 1] == '.');
    return st_str_slice(name, start, end);
}

void st_modules_set_named(st_modules *modules, st_str pattern, uint8_t scheme) {
    pattern = without_outer_dots(pattern);
    bool wild = memchr(pattern.data, '*', pattern.length) != NULL;
    char *dotted = st_format(wild ? "*.%.*s.*" : ".%.*s.", ST_STR_ARGS(pattern));
    for (size_t i = 0; i < modules->list.count; i++) {
        const st_module *module = &modules->list.items[i];
        if (wild ? fnmatch(dotted, module->dotted_name, 0) == 0
                 : strstr(module->dotted_name, dotted) != NULL)
            *module->scheme = scheme;
    }
    free(dotted);
}

void st_modules_set_ending(st_modules *modules, st_str ending, uint8_t scheme) {
    char *dotted = st_format(".%.*s.", ST_STR_ARGS(ending));
    size_t length = strlen(dotted);
    for (size_t i = 0; i < modules->list.count; i++) {
        const st_module *module = &modules->list.items[i];
        size_t whole = strlen(module->dotted_name);
        if (whole >= length && strcmp(module->dotted_name + whole - length, dotted) == 0)
            *module->scheme = scheme;
    }
    free(dotted);
}

void st_modules_set_matching(st_modules *modules, st_str expression, uint8_t scheme) {
    int status = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)expression.data, expression.length, PCRE2_ANCHORED,
                                     &status, &offset, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    ST_ASSERT(match && limits);
    pcre2_set_match_limit(limits, MATCH_STEPS);
    bool usable = code != NULL;
    for (size_t i = 0; usable && !modules->fields->failed && i < modules->list.count; i++) {
        const st_module *module = &modules->list.items[i];
        status = pcre2_match(code, (PCRE2_SPTR)module->dotted_name + 1,
                             strlen(module->dotted_name) - 2, 0, 0, match, limits);
        usable = status >= PCRE2_ERROR_NOMATCH;
        if (status >= 0)
            *module->scheme = scheme;
    }
    if (!usable)
        st_fields_fail(modules->fields, "the regular expression \"%.*s\" is invalid or too slow",
                       ST_STR_ARGS(expression));
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(code);
}

void st_modules_exclude(st_modules *modules, const char *key) {
    ST_JSON_FOREACH (item, st_fields_get(modules->fields, key, ST_JSON_ARRAY)) {
        st_str pattern;
        if (st_json_string(item, &pattern))
            st_modules_set_named(modules, pattern, ST_SCHEME_PLAIN);
        else
            st_fields_fail(modules->fields, "%s must hold strings", key);
    }
}

uint32_t st_modules_group_size(st_fields *fields, uint32_t fallback) {
    int64_t stated = 0;
    if (st_json_integer(st_json_get(fields->object, "group_size"), &stated) && stated == -1)
        return 0;
    uint32_t size = st_fields_count(fields, "group_size", fallback, ST_MAX_WIDTH);
    if (size % 8 != 0)
        st_fields_fail(fields, "group_size is %u, but only multiples of 8 are supported", size);
    return size;
}

st_weight_scheme st_scheme_fp8_blocks(st_fields *fields, const char *key) {
    const st_json *block = st_fields_get(fields, key, ST_JSON_ARRAY);
    st_weight_scheme scheme = ST_SCHEME_FP8_ROWS;
    int64_t rows = 0, columns = 0;
    if (!block)
        return scheme;
    if (st_json_count(block) == 2 && st_json_integer(st_json_first(block), &rows) &&
        st_json_integer(st_json_next(st_json_first(block)), &columns) && rows >= 1 &&
        rows <= ST_MAX_WIDTH && columns >= 8 && columns <= ST_MAX_WIDTH && columns % 8 == 0) {
        scheme.group_rows = (uint32_t)rows;
        scheme.group_columns = (uint32_t)columns;
    } else {
        st_fields_fail(fields, "%s must be two sizes, of which the second is a multiple of 8", key);
    }
    return scheme;
}
