#include "scheduler/planner/step_times.h"

#include <math.h>
#include <stdlib.h>

enum { SWEEPS = 2000, VALUE_BYTES = 2, LOGIT_BYTES = 4, ALL_REDUCES_A_LAYER = 2 };
enum { POINT, DECODE_TOKENS, OUTPUTS, PAIRS, TERMS };

static const st_step_curve *curve_for(const st_step_fit *fit, st_step_work work) {
    return work.prefill_pairs > 0 ? &fit->mixed : &fit->decoding;
}

/* The first point with at least this many rows, or the count. */
static size_t place_of(const st_step_curve *curve, uint32_t rows) {
    size_t low = 0, high = curve->points.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (curve->points.items[middle].rows < rows)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void add_point(st_step_curve *curve, uint32_t rows) {
    size_t place = place_of(curve, rows);
    if (place < curve->points.count && curve->points.items[place].rows == rows)
        return;
    ST_PUSH(&curve->points, (st_curve_point){0});
    for (size_t i = curve->points.count - 1; i > place; i--)
        curve->points.items[i] = curve->points.items[i - 1];
    curve->points.items[place] = (st_curve_point){.rows = rows};
}

/* A measured step as a sum of unknowns times amounts, divided by its time so that it should be 1.
 */
typedef struct {
    double *unknowns[TERMS];
    double amounts[TERMS];
} equation;

static equation equation_of(st_step_fit *fit, st_timed_step step) {
    st_step_curve *curve = (st_step_curve *)curve_for(fit, step.work);
    st_curve_point *point = &curve->points.items[place_of(curve, step.work.rows)];
    double weight = 1 / step.seconds;
    return (equation){
        {&point->seconds, &curve->decode_token_s, &fit->output_s, &fit->prefill_pair_s},
        {weight, (double)step.work.decode_tokens * weight, (step.work.outputs - 1) * weight,
         (double)step.work.prefill_pairs * weight}};
}

/* Gives one unknown the value, not below 0, with the least squared error while the others stay. */
static void improve(double *unknown, int term, const equation *equations, size_t count) {
    double along = 0, length = 0;
    for (const equation *e = equations; e < equations + count; e++) {
        if (e->unknowns[term] != unknown)
            continue;
        double residual = 1;
        for (int i = 0; i < TERMS; i++)
            residual -= *e->unknowns[i] * e->amounts[i];
        along += residual * e->amounts[term];
        length += e->amounts[term] * e->amounts[term];
    }
    if (length > 0)
        *unknown = fmax(*unknown + along / length, 0);
}

static void improve_curve(st_step_curve *curve, const equation *equations, size_t count) {
    for (size_t i = 0; i < curve->points.count; i++)
        improve(&curve->points.items[i].seconds, POINT, equations, count);
    improve(&curve->decode_token_s, DECODE_TOKENS, equations, count);
}

st_step_fit st_step_fit_create(const st_profile *profile) {
    st_step_fit fit = {.model = profile->model};
    const st_timed_step *steps = profile->steps.items;
    size_t count = profile->steps.count;
    for (size_t i = 0; i < count; i++)
        add_point((st_step_curve *)curve_for(&fit, steps[i].work), steps[i].work.rows);
    equation *equations = st_alloc(count, sizeof *equations);
    for (size_t i = 0; i < count; i++)
        equations[i] = equation_of(&fit, steps[i]);
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
        improve_curve(&fit.decoding, equations, count);
        improve_curve(&fit.mixed, equations, count);
        improve(&fit.prefill_pair_s, PAIRS, equations, count);
        improve(&fit.output_s, OUTPUTS, equations, count);
    }
    free(equations);
    return fit;
}

void st_step_fit_free(st_step_fit *fit) {
    free(fit->decoding.points.items);
    free(fit->mixed.points.items);
}

/* Past its last point, time grows in proportion to the rows. */
static double read_curve(const st_step_curve *curve, uint32_t rows) {
    size_t place = place_of(curve, rows);
    const st_curve_point *points = curve->points.items;
    if (place == curve->points.count)
        return points[place - 1].seconds * rows / points[place - 1].rows;
    if (place == 0)
        return points[0].seconds;
    st_curve_point below = points[place - 1], above = points[place];
    return below.seconds +
           (above.seconds - below.seconds) * (rows - below.rows) / (above.rows - below.rows);
}

/* What one rank has of a model, in values. */
typedef struct {
    double layers, layer_weights, head_weights, kv_width, query_width;
} share;

static share share_of(st_model_shape model, uint32_t tensor_parallel, uint32_t pipeline_parallel) {
    uint32_t layers = ST_CEIL_DIV(model.layers, pipeline_parallel);
    uint32_t kv_heads = ST_CEIL_DIV(model.kv_heads, tensor_parallel);
    double queries = (double)model.heads * model.head_dim / tensor_parallel;
    double keys = (double)kv_heads * model.head_dim;
    double mlp = (double)model.mlp_matrices * model.intermediate / tensor_parallel;
    return (share){.layers = layers,
                   .layer_weights = (2 * queries + 2 * keys + mlp) * model.hidden * layers,
                   .head_weights = (double)model.vocabulary * model.hidden / tensor_parallel,
                   .kv_width = 2 * keys * layers,
                   .query_width = queries * layers};
}

/* A ring moves nearly twice the data in an all-reduce, and nearly all of it in a gather. */
static void add_collectives(st_step_times *times, st_model_shape model, share rank,
                            uint32_t tensor_parallel, bool pipelined, st_link_speed link) {
    double others = 1 - 1.0 / tensor_parallel,
           row_s = model.hidden * VALUE_BYTES / link.bytes_per_s;
    double all_reduces = tensor_parallel > 1 ? ALL_REDUCES_A_LAYER * rank.layers : 0;
    times->collectives_s = (all_reduces + (tensor_parallel > 1) + pipelined) * link.latency_s;
    times->collective_row_s = (all_reduces * 2 * others + pipelined) * row_s;
    times->collective_output_s = others * model.vocabulary * LOGIT_BYTES / link.bytes_per_s;
}

/* Decode attention shows how fast memory can be read. What a step of one row takes beyond reading
 * its weights at that speed is put down to launching its kernels, which smaller layers still pay.
 */
st_step_times st_step_times_scale(const st_step_fit *fit, st_model_shape model,
                                  uint32_t tensor_parallel, uint32_t pipeline_parallel,
                                  st_link_speed link) {
    share measured = share_of(fit->model, 1, 1);
    share rank = share_of(model, tensor_parallel, pipeline_parallel);
    double weights = measured.layer_weights + measured.head_weights;
    double least_s = INFINITY;
    for (size_t i = 0; i < fit->decoding.points.count; i++)
        least_s = fmin(least_s, fit->decoding.points.items[i].seconds);
    double reading_s = fit->decoding.decode_token_s / measured.kv_width * weights;
    reading_s = fmin(fmax(reading_s, least_s / 2), least_s);
    st_step_times times = {.fit = fit,
                           .head_s = reading_s * measured.head_weights / weights,
                           .launches_s = least_s - reading_s,
                           .layer_count = rank.layers / measured.layers,
                           .layer_size = rank.layer_weights / measured.layer_weights,
                           .head_size = rank.head_weights / measured.head_weights,
                           .kv_size = rank.kv_width / measured.kv_width,
                           .attention_size = rank.query_width / measured.query_width};
    add_collectives(&times, model, rank, tensor_parallel, pipeline_parallel > 1, link);
    return times;
}

double st_step_times_predict_s(const void *context, st_step_work work) {
    const st_step_times *times = context;
    const st_step_fit *fit = times->fit;
    const st_step_curve *curve = curve_for(fit, work);
    double layers_s = fmax(read_curve(curve, work.rows) - times->head_s - times->launches_s, 0);
    double head_s = work.outputs ? times->head_s + fit->output_s * (work.outputs - 1) : 0;
    return times->launches_s * times->layer_count + layers_s * times->layer_size +
           head_s * times->head_size +
           curve->decode_token_s * (double)work.decode_tokens * times->kv_size +
           fit->prefill_pair_s * (double)work.prefill_pairs * times->attention_size +
           times->collectives_s + times->collective_row_s * work.rows +
           times->collective_output_s * work.outputs;
}
