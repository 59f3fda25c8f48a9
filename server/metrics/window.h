/* The recent past, in bounded memory at any request rate. Time passes in ticks of about a second.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    ST_WINDOW_TICKS = 60, /* that latencies and attainment cover */
    ST_RATE_TICKS = 5,    /* that a rate, and each point of the history, covers */
    ST_HISTORY_TICKS = 120,
};

typedef enum {
    ST_FLOW_REQUESTS,
    ST_FLOW_PROMPT_TOKENS,
    ST_FLOW_GENERATION_TOKENS,
    ST_FLOW_MIGRATED_BLOCKS,
    ST_FLOW_MIGRATED_BYTES,
    ST_FLOWS,
} st_flow;

/* Rates, from amounts that are added as they come. Zero-initialise it. */
typedef struct {
    uint64_t amounts[ST_FLOWS]; /* since the last tick */
    struct {
        uint64_t amounts[ST_FLOWS];
        double seconds;
    } past[ST_RATE_TICKS];
    uint32_t next;
} st_meter;

void st_meter_tick(st_meter *meter, double seconds);
double st_meter_rate_per_s(const st_meter *meter, st_flow flow);

typedef enum { ST_LATENCY_TTFT, ST_LATENCY_TPOT, ST_LATENCIES } st_latency;

/* Seconds, within 2.2%; NaN where there is no sample. */
typedef struct {
    double p50, p90, p99;
} st_percentiles;

typedef struct {
    uint64_t requests, met, met_ttft, met_tpot;
} st_attainment;

typedef struct {
    st_percentiles latencies[ST_LATENCIES];
    double rates_per_s[ST_FLOWS];
} st_history_point;

typedef struct st_window st_window;

st_window *st_window_create(void); /* release with free() */
void st_window_add_latency(st_window *window, st_latency latency, double seconds);
/* The counts of the present tick, to add to. */
st_attainment *st_window_tally(st_window *window);
/* Ends a tick, and adds a point to the history with the meter's rates. */
void st_window_tick(st_window *window, const st_meter *meter);

st_percentiles st_window_percentiles(const st_window *window, st_latency latency);
st_attainment st_window_attainment(const st_window *window);
/* The point from `age` ticks before the last, or NULL. */
const st_history_point *st_window_history(const st_window *window, uint32_t age);
