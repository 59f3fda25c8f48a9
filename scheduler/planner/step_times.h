/* How long any step takes, from a profile: on its own device and model, and then scaled to another
 * model divided among several such devices.
 *
 * A step is a time for its rows, read off a curve, plus a price for each output, each cached token
 * that decode rows read, and each pair of prefill attention. The curve has a point at every row
 * count that was measured, so it keeps the stairs of a GEMM's tiles. Steps that only decode have a
 * curve and a price of their own, since they are replayed and run at another clock. */
#pragma once

#include "scheduler/planner/profile.h"

typedef struct {
    uint32_t rows;
    double seconds;
} st_curve_point;

typedef struct {
    ST_VECTOR(st_curve_point) points; /* by rows */
    double decode_token_s;
} st_step_curve;

typedef struct {
    st_model_shape model;
    st_step_curve decoding, mixed;
    double output_s, prefill_pair_s;
} st_step_fit;

st_step_fit st_step_fit_create(const st_profile *profile);
void st_step_fit_free(st_step_fit *fit);

/* Assumed, since one device cannot measure it. */
typedef struct {
    double bytes_per_s, latency_s;
} st_link_speed;

/* Times for one worker. The factors turn the profile's model into its slowest stage. */
typedef struct {
    const st_step_fit *fit;
    double head_s, launches_s; /* the parts of the curves that do not scale with the layers' size */
    double layer_count, layer_size, head_size, kv_size, attention_size;
    double collectives_s, collective_row_s, collective_output_s;
} st_step_times;

st_step_times st_step_times_scale(const st_step_fit *fit, st_model_shape model,
                                  uint32_t tensor_parallel, uint32_t pipeline_parallel,
                                  st_link_speed link);

/* The time of one stage. `context` is an st_step_times. */
double st_step_times_predict_s(const void *context, st_step_work work);
