#include "scheduler/planner/profile.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/json_writer.h"

static const int64_t MOST_SIZE = 1 << 24, MOST_ROWS = 1 << 20, MOST_AMOUNT = 1LL << 50;
static const double LEAST_MS = 1e-4, MOST_MS = 1e7;
enum { MOST_STEPS = 4096 };

/* A whole number in one of the file's objects. */
typedef struct {
    const char *group, *key;
    size_t offset, bytes;
    int64_t least, most;
    bool since_version_2; /* it is left out when it is 0 */
} field;

#define FIELD(group, key, least, most)                                                             \
    {                                                                                              \
#group, #key, offsetof(st_profile, group.key), sizeof(((st_profile *)0)->group.key),       \
            least, most, false                                                                     \
    }

#define ADDED(key, most)                                                                           \
    { "model", #key, offsetof(st_profile, model.key), sizeof(uint32_t), 1, most, true }

static const field FIELDS[] = {
    FIELD(model, layers, 1, MOST_SIZE),
    FIELD(model, hidden, 1, MOST_SIZE),
    FIELD(model, intermediate, 1, MOST_SIZE),
    FIELD(model, heads, 1, MOST_SIZE),
    FIELD(model, kv_heads, 1, MOST_SIZE),
    FIELD(model, head_dim, 1, MOST_SIZE),
    FIELD(model, vocabulary, 1, MOST_SIZE),
    FIELD(model, mlp_matrices, 2, 3),
    ADDED(experts, MOST_SIZE),
    ADDED(experts_per_token, MOST_SIZE),
    ADDED(quantized_bits, 8),
    FIELD(memory, total_bytes, 1, MOST_AMOUNT),
    FIELD(memory, workspace_bytes, 0, MOST_AMOUNT),
    FIELD(memory, link_bytes, 0, MOST_AMOUNT),
    FIELD(memory, pool_tokens, 1, MOST_AMOUNT),
    FIELD(batch, rows, 2, MOST_ROWS),
    FIELD(batch, sequences, 1, MOST_ROWS),
    FIELD(batch, tile_rows, 1, MOST_ROWS),
};

bool st_profile_is_of_cpu(const st_profile *profile) {
    return strcmp(profile->backend, "cpu") == 0;
}

/* A step reads the experts that its rows choose, so its time follows no ratio of sizes. Quantised
 * weights run on other kernels. */
bool st_profile_check_model(const st_profile *profile, st_model_shape model, bool is_hybrid,
                            st_error *error) {
    static const char REMEDY[] = "take a profile of this model with `stserve --profile`, which "
                                 "--dummy-weights allows, and pass it as --profile";
    st_model_shape measured = profile->model;
    measured.layers = model.layers;
    bool has_experts = model.experts > 0 || measured.experts > 0;
    if ((has_experts || is_hybrid) && memcmp(&model, &measured, sizeof model) != 0)
        return st_fail(error,
                       "the profile is of other layers than the model's, and times cannot be "
                       "scaled to or from %s; %s",
                       has_experts ? "layers of experts" : "a hybrid's layers", REMEDY);
    return model.quantized_bits == measured.quantized_bits ||
           st_fail(error, "the profile is of %u-bit weights, and the model has %u-bit ones; %s",
                   measured.quantized_bits ? measured.quantized_bits : 16,
                   model.quantized_bits ? model.quantized_bits : 16, REMEDY);
}

static void write_groups(const st_profile *profile, st_json_writer *json) {
    for (const field *f = FIELDS, *end = FIELDS + ST_COUNT(FIELDS); f < end; f++) {
        const void *at = (const char *)profile + f->offset;
        if (f == FIELDS || strcmp(f->group, f[-1].group) != 0)
            st_json_begin_object(json, f->group);
        uint64_t value =
            f->bytes == sizeof(uint64_t) ? *(const uint64_t *)at : *(const uint32_t *)at;
        if (value > 0 || !f->since_version_2)
            st_json_put_count(json, f->key, value);
        if (f + 1 == end || strcmp(f->group, f[1].group) != 0)
            st_json_end(json);
    }
}

static void write_step(st_step_work work, double seconds, st_json_writer *json) {
    char ms[32];
    snprintf(ms, sizeof ms, "%.5g", seconds * 1e3);
    st_json_begin_object(json, NULL);
    st_json_put_count(json, "rows", work.rows);
    st_json_put_count(json, "outputs", work.outputs);
    st_json_put_count(json, "decode_tokens", work.decode_tokens);
    st_json_put_count(json, "prefill_pairs", work.prefill_pairs);
    st_json_put_raw(json, "ms", st_str_from(ms));
    st_json_end(json);
}

void st_profile_write(const st_profile *profile, st_buf *out) {
    st_json_writer *json = &(st_json_writer){.out = out, .spaced = true};
    st_json_begin_object(json, NULL);
    st_json_break_lines(json);
    bool first_version = profile->model.experts == 0 && profile->model.quantized_bits == 0;
    st_json_put_count(json, "profile_version", first_version ? 1 : ST_PROFILE_VERSION);
    st_json_put_text(json, "device", profile->device);
    st_json_put_text(json, "backend", profile->backend);
    st_json_put_text(json, "dtype", profile->dtype);
    if (st_profile_is_of_cpu(profile) && profile->cpu_threads > 0)
        st_json_put_count(json, "cpu_threads", profile->cpu_threads);
    write_groups(profile, json);
    st_json_begin_array(json, "steps");
    st_json_break_lines(json);
    for (size_t i = 0; i < profile->steps.count; i++)
        write_step(profile->steps.items[i].work, profile->steps.items[i].seconds, json);
    st_json_end(json);
    st_json_end(json);
    st_buf_puts(out, "\n");
}

static bool read_integer(const st_json *object, const char *key, int64_t least, int64_t most,
                         int64_t *value, st_error *error) {
    return (st_json_integer(st_json_get(object, key), value) && *value >= least &&
            *value <= most) ||
           st_fail(error, "%s must be a whole number from %" PRId64 " to %" PRId64, key, least,
                   most);
}

static bool read_text(const st_json *root, const char *key, char **out, st_error *error) {
    st_str text;
    if (!st_json_string(st_json_get(root, key), &text))
        return st_fail(error, "%s must be a string", key);
    *out = st_str_copy(text);
    return true;
}

/* All that follows depends on which kind of device it is. */
static bool read_backend(st_profile *profile, const st_json *root, st_error *error) {
    if (!read_text(root, "backend", &profile->backend, error))
        return false;
    if (!st_profile_is_of_cpu(profile))
        return strncmp(profile->backend, "cuda", strlen("cuda")) == 0 ||
               st_fail(error, "backend is \"%s\"; use cpu, cuda or cuda-sm90", profile->backend);
    int64_t threads = 0;
    bool ok = !st_json_get(root, "cpu_threads") ||
              read_integer(root, "cpu_threads", 1, MOST_SIZE, &threads, error);
    profile->cpu_threads = (uint32_t)threads;
    return ok;
}

static bool read_fields(st_profile *profile, const st_json *root, st_error *error) {
    for (const field *f = FIELDS; f < FIELDS + ST_COUNT(FIELDS); f++) {
        void *at = (char *)profile + f->offset;
        int64_t value = 0;
        if (f->since_version_2 && !st_json_get(st_json_get(root, f->group), f->key))
            continue;
        if (!read_integer(st_json_get(root, f->group), f->key, f->least, f->most, &value, error)) {
            st_error_prefix(error, "%s", f->group);
            return false;
        }
        if (f->bytes == sizeof(uint64_t))
            *(uint64_t *)at = (uint64_t)value;
        else
            *(uint32_t *)at = (uint32_t)value;
    }
    return profile->batch.sequences <= profile->batch.rows ||
           st_fail(error, "batch: sequences must not exceed rows");
}

static bool read_step(st_profile *profile, const st_json *step, st_error *error) {
    int64_t rows = 0, outputs = 0, tokens = 0, pairs = 0;
    double ms = 0;
    if (!read_integer(step, "rows", 1, MOST_ROWS, &rows, error) ||
        !read_integer(step, "outputs", 1, rows, &outputs, error) ||
        !read_integer(step, "decode_tokens", 0, MOST_AMOUNT, &tokens, error) ||
        !read_integer(step, "prefill_pairs", 0, MOST_AMOUNT, &pairs, error))
        return false;
    if (!st_json_number(st_json_get(step, "ms"), &ms) || !(ms >= LEAST_MS && ms <= MOST_MS))
        return st_fail(error, "ms must be a number from %g to %g", LEAST_MS, MOST_MS);
    st_step_work work = {(uint32_t)rows, (uint32_t)outputs, (uint64_t)tokens, (uint64_t)pairs, 0};
    ST_PUSH(&profile->steps, (st_timed_step){work, ms / 1e3});
    return true;
}

static bool read_steps(st_profile *profile, const st_json *steps, st_error *error) {
    size_t with_prefill = 0;
    ST_JSON_FOREACH (step, steps) {
        if (!read_step(profile, step, error)) {
            st_error_prefix(error, "steps[%zu]", profile->steps.count);
            return false;
        }
        with_prefill += profile->steps.items[profile->steps.count - 1].work.prefill_pairs > 0;
    }
    size_t count = profile->steps.count;
    return (with_prefill > 0 && with_prefill < count && count <= MOST_STEPS) ||
           st_fail(error, "steps must hold some with prefill and some without, and at most %d",
                   MOST_STEPS);
}

static bool read_profile(st_profile *profile, const st_json *root, st_error *error) {
    int64_t version = 0;
    if (!st_json_integer(st_json_get(root, "profile_version"), &version))
        return st_fail(error, "it has no profile_version; `stserve --profile` writes a profile");
    if (version < 1 || version > ST_PROFILE_VERSION)
        return st_fail(error,
                       "profile_version is %" PRId64 ", but this stctl reads versions 1 to %d",
                       version, ST_PROFILE_VERSION);
    return read_text(root, "device", &profile->device, error) &&
           read_backend(profile, root, error) && read_text(root, "dtype", &profile->dtype, error) &&
           read_fields(profile, root, error) &&
           read_steps(profile, st_json_get(root, "steps"), error);
}

bool st_profile_parse(st_profile *profile, st_str text, st_error *error) {
    st_json *root = st_json_parse(text, (st_json_options){.relaxed = true}, error);
    bool ok = root && read_profile(profile, root, error);
    st_json_free(root);
    return ok;
}

void st_profile_free(st_profile *profile) {
    free(profile->device);
    free(profile->backend);
    free(profile->dtype);
    free(profile->steps.items);
}
