#include "tests/kernels/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "tests/kernels/unchecked.h"

typedef struct {
    size_t outputs, inputs;
    double *weights, *biases, *gain, *norm_bias, *query_gain, *key_gain, *value_gain;
    double epsilon;
    bool centered;
} matrix;

/* It reads the caller's sequences in place. */
typedef struct {
    st_dtype dtype;
    st_step_spec spec;
    const st_batch_sequence *sequences, *end;
} step;

static void close_device(st_device *device) {
    free(device);
}

static void *allocate(st_device *device, size_t bytes, st_error *error) {
    (void)device, (void)error;
    return st_alloc(bytes, 1);
}

static void release(st_device *device, void *memory) {
    (void)device;
    free(memory);
}

static void copy(st_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memcpy(to, from, bytes);
}

static bool finish(st_device *device, st_error *error) {
    (void)device, (void)error;
    return true;
}

static double *copy_vector(const st_tensor *vector) {
    double *values = vector->rows > 0 ? st_alloc(vector->columns, sizeof *values) : NULL;
    for (size_t i = 0; values && i < vector->columns; i++)
        values[i] = st_tensor_value(vector, i);
    return values;
}

void reference_expand(double *to, st_weight weight, st_dtype dtype) {
    bool plain = weight.format == ST_WEIGHT_PLAIN;
    void *codes = plain || weight.codes ? NULL : st_weight_quantize(&weight);
    for (uint32_t row = 0; row < weight.rows; row++, to += weight.columns)
        for (uint32_t column = 0; column < weight.columns; column++) {
            float value = st_weight_value(&weight, row, column);
            uint16_t stored;
            st_dtype_store(dtype, &stored, 0, value);
            to[weight.column_inputs ? weight.column_inputs[column] : column] =
                plain ? st_dtype_load(dtype, &stored, 0) : value;
        }
    free(codes);
}

static st_matrix *matrix_create(st_device *device, const st_matrix_spec *spec, st_error *error) {
    (void)error;
    matrix *m = st_alloc(1, sizeof *m);
    m->inputs = spec->part_count > 0 ? spec->parts[0].columns : spec->norm.columns;
    for (uint32_t p = 0; p < spec->part_count; p++)
        m->outputs += spec->parts[p].rows;
    double *weight = m->weights = st_alloc(m->outputs * m->inputs, sizeof(double));
    double *bias = m->biases = st_alloc(m->outputs, sizeof(double));
    for (uint32_t p = 0; p < spec->part_count; p++) {
        reference_expand(weight, spec->parts[p], device->dtype);
        weight += spec->parts[p].rows * m->inputs;
        for (size_t i = 0; spec->biases[p].rows > 0 && i < spec->parts[p].rows; i++)
            *bias++ = st_tensor_value(&spec->biases[p], i);
    }
    m->gain = copy_vector(&spec->norm);
    m->norm_bias = copy_vector(&spec->norm_bias);
    m->query_gain = copy_vector(&spec->query_norm);
    m->key_gain = copy_vector(&spec->key_norm);
    m->value_gain = copy_vector(&spec->value_norm);
    m->centered = spec->norm_centered;
    m->epsilon = spec->norm_epsilon;
    return (st_matrix *)m;
}

static void matrix_free(st_device *device, st_matrix *handle) {
    (void)device;
    matrix *m = (matrix *)handle;
    free(m->weights);
    free(m->biases);
    free(m->gain);
    free(m->norm_bias);
    free(m->query_gain);
    free(m->key_gain);
    free(m->value_gain);
    free(m);
}

static st_step *step_create(st_device *device, const st_step_spec *spec, st_error *error) {
    (void)error;
    return st_copy(&(step){.dtype = device->dtype, .spec = *spec}, 1, sizeof(step));
}

static void step_free(st_step *handle) {
    free(handle);
}

static st_step_shape step_load(st_step *handle, const st_batch_sequence *sequences,
                               uint32_t count) {
    step *s = (step *)handle;
    s->sequences = sequences;
    s->end = sequences + count;
    st_step_shape shape = {0};
    for (uint32_t i = 0; i < count; i++) {
        shape.rows += sequences[i].rows;
        shape.outputs += sequences[i].outputs;
    }
    return shape;
}

UNCHECKED void load(const step *s, double *to, const void *from, size_t first, size_t count) {
    const float *values = every_value(s->dtype);
    for (size_t i = 0; i < count; i++)
        to[i] = values[((const uint16_t *)from)[first + i]];
}

static void store(const step *s, void *to, size_t first, const double *from, size_t count) {
    for (size_t i = 0; i < count; i++)
        st_dtype_store(s->dtype, to, first + i, (float)from[i]);
}

/* Eight sums, so that none waits for the last. */
UNCHECKED double dot(const double *a, const double *b, size_t count) {
    typedef double pair __attribute__((vector_size(16), aligned(8), may_alias));
    pair first = {0}, second = {0}, third = {0}, fourth = {0};
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        const pair *x = (const pair *)(a + i), *y = (const pair *)(b + i);
        first += x[0] * y[0];
        second += x[1] * y[1];
        third += x[2] * y[2];
        fourth += x[3] * y[3];
    }
    pair both = first + second + third + fourth;
    double sum = both[0] + both[1];
    for (; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

UNCHECKED void add_scaled(double *sums, double scale, const double *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        sums[i] += scale * values[i];
}

static void rms_norm(double *x, const double *gain, double epsilon, size_t count) {
    double rms = sqrt(dot(x, x, count) / (double)count + epsilon);
    for (size_t i = 0; i < count; i++)
        x[i] *= gain[i] / rms;
}

/* norm(in[row]), to be freed. */
static double *load_normed(const step *s, const matrix *m, const void *in, size_t row) {
    double *x = st_alloc(m->inputs, sizeof *x), sum = 0;
    load(s, x, in, row * m->inputs, m->inputs);
    if (!m->gain)
        return x;
    for (size_t i = 0; m->centered && i < m->inputs; i++)
        sum += x[i];
    for (size_t i = 0; i < m->inputs; i++)
        x[i] -= sum / (double)m->inputs;
    rms_norm(x, m->gain, m->epsilon, m->inputs);
    if (m->norm_bias)
        add_scaled(x, 1, m->norm_bias, m->inputs);
    return x;
}

/* norm(in[row]) · Wᵀ + bias, to be freed. */
static double *project(const step *s, const matrix *m, const void *in, size_t row) {
    double *x = load_normed(s, m, in, row), *out = st_alloc(m->outputs, sizeof *out);
    for (size_t i = 0; i < m->outputs; i++)
        out[i] = dot(x, m->weights + i * m->inputs, m->inputs) + m->biases[i];
    free(x);
    return out;
}

static void embed(st_step *handle, void *x, const st_matrix *table, float scale,
                  const st_sampler *sampler) {
    (void)sampler;
    const step *s = (step *)handle;
    const matrix *m = (const matrix *)table;
    size_t at = 0;
    for (const st_batch_sequence *q = s->sequences; q < s->end; q++)
        for (uint32_t i = 0; i < q->rows; i++)
            for (size_t k = 0; k < m->inputs; k++)
                st_dtype_store(s->dtype, x, at++,
                               (float)m->weights[q->tokens[i] * m->inputs + k] * scale);
}

static void add_positions(st_step *handle, void *x, const st_matrix *table, uint32_t first) {
    const step *s = (step *)handle;
    const matrix *m = (const matrix *)table;
    size_t at = 0;
    for (const st_batch_sequence *q = s->sequences; q < s->end; q++) {
        const double *rows = m->weights + (first + q->cached) * m->inputs;
        for (size_t i = 0; i < q->rows * m->inputs; i++, at++)
            st_dtype_store(s->dtype, x, at, (float)(st_dtype_load(s->dtype, x, at) + rows[i]));
    }
}

static uint8_t *find_pair(const st_kv_cache *cache, const st_batch_sequence *q, size_t layer,
                          size_t head, size_t position) {
    return (uint8_t *)cache->data +
           q->blocks[position / cache->block_tokens] * cache->block_stride +
           layer * cache->layer_stride + head * cache->head_stride;
}

static void rotate(const st_rope_spec *rope, double *heads, size_t count, size_t dim,
                   uint32_t position) {
    size_t half = rope->dims / 2;
    for (size_t i = 0; i < half; i++) {
        double angle = (float)position * rope->frequencies[i];
        double cosine = cos(angle) * rope->magnitude, sine = sin(angle) * rope->magnitude;
        for (double *head = heads; head < heads + count * dim; head += dim) {
            double low = head[i], high = head[half + i];
            head[i] = low * cosine - high * sine;
            head[half + i] = high * cosine + low * sine;
        }
    }
}

static void project_qkv(st_step *handle, void *queries, const st_kv_cache *cache,
                        const st_attention_spec *attention, const void *x, const st_matrix *qkv) {
    const step *s = (step *)handle;
    const matrix *m = (const matrix *)qkv;
    size_t row = 0, dim = cache->head_dim, heads = s->spec.heads, kv_heads = cache->kv_heads;
    for (const st_batch_sequence *q = s->sequences; q < s->end; q++) {
        for (uint32_t position = q->cached; position < q->cached + q->rows; position++, row++) {
            double *out = project(s, m, x, row);
            for (size_t head = 0; m->query_gain && head < heads + kv_heads; head++)
                rms_norm(out + head * dim, head < heads ? m->query_gain : m->key_gain, m->epsilon,
                         dim);
            for (size_t head = 0; m->value_gain && head < kv_heads; head++)
                rms_norm(out + (heads + kv_heads + head) * dim, m->value_gain, m->epsilon, dim);
            rotate(&s->spec.ropes[attention->rope], out, heads + kv_heads, dim, position);
            store(s, queries, row * heads * dim, out, heads * dim);
            for (size_t head = 0; head < kv_heads; head++) {
                uint8_t *pair = find_pair(cache, q, attention->layer, head, position);
                size_t key = position % cache->block_tokens * dim;
                store(s, pair, key, out + (heads + head) * dim, dim);
                store(s, pair, key + cache->block_tokens * dim,
                      out + (heads + kv_heads + head) * dim, dim);
            }
            free(out);
        }
    }
}

/* Replaces the query with its result. `pairs` is [count][key, value][dim]. */
static void attend_one(double *query, const double *pairs, size_t count, size_t dim, double scale,
                       double sink) {
    double *scores = st_alloc(count, sizeof *scores), highest = sink;
    for (size_t t = 0; t < count; t++) {
        scores[t] = dot(query, pairs + 2 * t * dim, dim) * scale;
        highest = fmax(highest, scores[t]);
    }
    double total = exp(sink - highest);
    for (size_t t = 0; t < count; t++) {
        scores[t] = exp(scores[t] - highest);
        total += scores[t];
    }
    memset(query, 0, dim * sizeof *query);
    for (size_t t = 0; t < count; t++)
        add_scaled(query, scores[t] / total, pairs + (2 * t + 1) * dim, dim);
    free(scores);
}

double reference_e4m3(uint8_t code) {
    int exponent = code >> 3 & 15, mantissa = code & 7;
    double magnitude = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0;
    return (code & 0x7F) == 0x7F ? NAN : code & 0x80 ? -magnitude : magnitude;
}

double reference_kv_scale(uint8_t exponent, float checkpoint_scale) {
    double factor = checkpoint_scale > 0 ? checkpoint_scale / exp2f(logbf(checkpoint_scale)) : 1;
    return exponent == 0xFF ? NAN : ldexp(factor * (4 + exponent % 4), exponent / 4 - 22);
}

static void load_codes(double *to, const uint8_t *pair, const st_kv_cache *cache, size_t token,
                       const float checkpoint_scales[2]) {
    size_t dim = cache->head_dim, tile = cache->block_tokens * dim;
    for (size_t part = 0; part < 2; part++) {
        double scale =
            reference_kv_scale(pair[2 * tile + 2 * token + part], checkpoint_scales[part]);
        for (size_t i = 0; i < dim; i++)
            *to++ = reference_e4m3(pair[part * tile + token * dim + i]) * scale;
    }
}

static double *load_pairs(const step *s, const st_kv_cache *cache, const st_batch_sequence *q,
                          const st_attention_spec *attention, size_t head) {
    size_t dim = cache->head_dim, length = q->cached + q->rows;
    double *pairs = st_alloc(2 * length * dim, sizeof *pairs);
    for (size_t t = 0; t < length; t++) {
        const uint8_t *pair = find_pair(cache, q, attention->layer, head, t);
        if (cache->dtype == ST_KV_FP8) {
            load_codes(pairs + 2 * t * dim, pair, cache, t % cache->block_tokens,
                       attention->kv_scales);
            continue;
        }
        size_t key = t % cache->block_tokens * dim;
        load(s, pairs + 2 * t * dim, pair, key, dim);
        load(s, pairs + (2 * t + 1) * dim, pair, key + cache->block_tokens * dim, dim);
    }
    return pairs;
}

static void attend(st_step *handle, void *out, const void *queries, const st_kv_cache *cache,
                   const st_attention_spec *attention) {
    const step *s = (step *)handle;
    size_t window = attention->window ? attention->window : SIZE_MAX;
    size_t row = 0, dim = cache->head_dim, heads = s->spec.heads, group = heads / cache->kv_heads;
    double *query = st_alloc(dim, sizeof *query);
    for (const st_batch_sequence *q = s->sequences; q < s->end; row += q->rows, q++) {
        for (size_t kv_head = 0; kv_head < cache->kv_heads; kv_head++) {
            double *pairs = load_pairs(s, cache, q, attention, kv_head);
            for (size_t i = 0; i < q->rows * group; i++) {
                size_t at = ((row + i / group) * heads + kv_head * group + i % group) * dim;
                load(s, query, queries, at, dim);
                size_t length = q->cached + i / group + 1;
                size_t seen = ST_MIN(length - (s->spec.skips_first && length > 1), window);
                attend_one(query, pairs + 2 * (length - seen) * dim, seen, dim, attention->scale,
                           attention->sinks ? attention->sinks[at / dim % heads] : -INFINITY);
                store(s, out, at, query, dim);
            }
            free(pairs);
        }
    }
    free(query);
}

static void gather_outputs(st_step *handle, void *out, const void *in, uint32_t width) {
    const step *s = (step *)handle;
    const uint16_t *from = in;
    uint16_t *to = out;
    for (const st_batch_sequence *q = s->sequences; q < s->end; q++) {
        for (uint32_t i = 0; i < q->rows; i++, from += width) {
            if (q->rows - i > q->outputs)
                continue;
            memcpy(to, from, width * sizeof *to);
            to += width;
        }
    }
}

static void normalize(st_step *handle, void *x, const st_matrix *norm, uint32_t rows) {
    const matrix *m = (const matrix *)norm;
    for (size_t row = 0; row < rows; row++) {
        double *normed = load_normed((step *)handle, m, x, row);
        store((step *)handle, x, row * m->inputs, normed, m->inputs);
        free(normed);
    }
}

static double activate(double x, st_activation activation) {
    switch (activation) {
    case ST_ACTIVATION_RELU:
        return fmax(x, 0);
    case ST_ACTIVATION_GELU:
        return x * (1 + erf(x / sqrt(2))) / 2;
    case ST_ACTIVATION_GELU_TANH:
        return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    default:
        return x;
    }
}

static void project_activated(st_step *handle, void *out, const void *x, const st_matrix *weights,
                              st_activation activation, uint32_t rows) {
    const matrix *m = (const matrix *)weights;
    for (size_t row = 0; row < rows; row++) {
        double *sums = project((step *)handle, m, x, row);
        for (size_t i = 0; i < m->outputs; i++)
            sums[i] = activate(sums[i], activation);
        store((step *)handle, out, row * m->outputs, sums, m->outputs);
        free(sums);
    }
}

static void project_add(st_step *handle, void *x, const void *in, const st_matrix *weights,
                        uint32_t rows) {
    const step *s = (step *)handle;
    const matrix *m = (const matrix *)weights;
    for (size_t row = 0; row < rows; row++) {
        double *sums = project(s, m, in, row);
        for (size_t i = 0; i < m->outputs; i++)
            sums[i] += st_dtype_load(s->dtype, x, row * m->outputs + i);
        store(s, x, row * m->outputs, sums, m->outputs);
        free(sums);
    }
}

static void project_gated(st_step *handle, void *out, const void *x, const st_matrix *gate_up,
                          uint32_t rows) {
    const step *s = (step *)handle;
    const matrix *m = (const matrix *)gate_up;
    size_t width = m->outputs / 2;
    for (size_t row = 0; row < rows; row++) {
        double *sums = project(s, m, x, row);
        for (size_t i = 0; i < width; i++)
            sums[i] = sums[i] / (1 + exp(-sums[i])) * sums[width + i];
        store(s, out, row * width, sums, width);
        free(sums);
    }
}

static void project_logits(st_step *handle, float *logits, const void *x, const st_matrix *head,
                           uint32_t rows) {
    const matrix *m = (const matrix *)head;
    for (size_t row = 0; row < rows; row++) {
        double *sums = project((step *)handle, m, x, row);
        for (size_t i = 0; i < m->outputs; i++)
            logits[row * m->outputs + i] = (float)sums[i];
        free(sums);
    }
}

static void combine(st_step *handle, void *x, const void *in, st_combination how, uint32_t rows,
                    uint32_t width) {
    st_dtype dtype = ((const step *)handle)->dtype;
    for (size_t i = 0; i < (size_t)rows * width; i++) {
        double own = st_dtype_load(dtype, x, i), other = st_dtype_load(dtype, in, i);
        const double results[] = {[ST_COMBINE_ADD] = own + other,
                                  [ST_COMBINE_MULTIPLY] = own * other,
                                  [ST_COMBINE_SIGMOID] = own / (1 + exp(-other)),
                                  [ST_COMBINE_COPY] = other};
        st_dtype_store(dtype, x, i, (float)results[how]);
    }
}

static void scale_rows(st_step *handle, void *x, float factor, uint32_t rows, uint32_t width) {
    st_dtype dtype = ((const step *)handle)->dtype;
    for (size_t i = 0; i < (size_t)rows * width; i++)
        st_dtype_store(dtype, x, i, (float)((double)st_dtype_load(dtype, x, i) * factor));
}

static void cap_logits(st_step *handle, float *logits, float cap, uint32_t rows, uint32_t width) {
    (void)handle;
    for (size_t i = 0; i < (size_t)rows * width; i++)
        logits[i] = (float)(cap * tanh((double)logits[i] / cap));
}

static void copy_rows(st_step *handle, st_rows to, st_rows from, uint32_t count, uint32_t width) {
    (void)handle;
    for (size_t i = 0; i < count; i++)
        memcpy((uint16_t *)to.data + (to.indices ? to.indices[i] : i) * to.stride,
               (uint16_t *)from.data + (from.indices ? from.indices[i] : i) * from.stride,
               width * sizeof(uint16_t));
}

static void spread_logits(st_step *handle, float *out, uint32_t vocabulary, const float *in,
                          const int32_t *places, uint32_t width, uint32_t rows) {
    (void)handle;
    for (size_t i = 0; i < (size_t)rows * vocabulary; i++)
        out[i] =
            places[i % vocabulary] < 0 ? 0 : in[i / vocabulary * width + places[i % vocabulary]];
}

static st_matrix *view_without_norm(st_device *device, const st_matrix *whole) {
    (void)device;
    const matrix *m = (const matrix *)whole;
    return st_copy(&(matrix){m->outputs, m->inputs, m->weights, .biases = m->biases}, 1, sizeof *m);
}

static void view_free(st_device *device, st_matrix *view) {
    release(device, view);
}

st_device *reference_open(st_dtype dtype) {
    static const st_drafting_calls DRAFTING = {copy_rows, spread_logits, view_without_norm,
                                               view_free};
    static const st_kernels KERNELS = {
        .close = close_device,
        .alloc = allocate,
        .free = release,
        .upload = copy,
        .download = copy,
        .finish = finish,
        .matrix_create = matrix_create,
        .matrix_free = matrix_free,
        .step_create = step_create,
        .step_free = step_free,
        .step_load = step_load,
        .embed = embed,
        .add_positions = add_positions,
        .project_qkv = project_qkv,
        .attend = attend,
        .gather_outputs = gather_outputs,
        .normalize = normalize,
        .combine = combine,
        .scale = scale_rows,
        .cap_logits = cap_logits,
        .project = project_activated,
        .project_add = project_add,
        .project_gated = project_gated,
        .project_logits = project_logits,
        .experts = &REFERENCE_EXPERTS,
        .drafting = &DRAFTING,
    };
    return st_copy(&(st_device){&KERNELS, "reference", "reference", dtype}, 1, sizeof(st_device));
}
