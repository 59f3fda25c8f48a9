#include "server/metrics/window.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

/* Latencies are counted in bins that grow by a constant factor, from a microsecond to an hour. */
enum { BINS_AN_OCTAVE = 16, BINS = 32 * BINS_AN_OCTAVE };
static const double LEAST_S = 1e-6;

typedef struct {
    uint32_t bins[ST_LATENCIES][BINS];
    st_attainment attainment;
} tick;

struct st_window {
    uint64_t ended; /* ticks so far, and so the number of the present one */
    tick ticks[ST_WINDOW_TICKS];
    st_history_point history[ST_HISTORY_TICKS];
};

void st_meter_tick(st_meter *meter, double seconds) {
    memcpy(meter->past[meter->next].amounts, meter->amounts, sizeof meter->amounts);
    memset(meter->amounts, 0, sizeof meter->amounts);
    meter->past[meter->next].seconds = seconds;
    meter->next = (meter->next + 1) % ST_RATE_TICKS;
}

double st_meter_rate_per_s(const st_meter *meter, st_flow flow) {
    double amount = 0, seconds = 0;
    for (uint32_t i = 0; i < ST_RATE_TICKS; i++) {
        amount += (double)meter->past[i].amounts[flow];
        seconds += meter->past[i].seconds;
    }
    return seconds > 0 ? amount / seconds : 0;
}

st_window *st_window_create(void) {
    return st_alloc(1, sizeof(st_window));
}

static tick *present(st_window *window) {
    return &window->ticks[window->ended % ST_WINDOW_TICKS];
}

void st_window_add_latency(st_window *window, st_latency latency, double seconds) {
    double bin = log2(fmax(seconds, LEAST_S) / LEAST_S) * BINS_AN_OCTAVE;
    present(window)->bins[latency][(uint32_t)fmin(bin, BINS - 1)]++;
}

st_attainment *st_window_tally(st_window *window) {
    return &present(window)->attainment;
}

/* The middle of the bin that holds the least value with that share of all at or below it. */
static double percentile(const uint64_t *bins, uint64_t total, uint64_t percent) {
    uint64_t rank = ST_CEIL_DIV(total * percent, 100), seen = 0;
    for (uint32_t bin = 0; total > 0 && bin < BINS; bin++) {
        seen += bins[bin];
        if (seen >= rank)
            return LEAST_S * exp2((bin + 0.5) / BINS_AN_OCTAVE);
    }
    return NAN;
}

/* Over the present tick and those before it, `count` in all. */
static st_percentiles percentiles_of(const st_window *window, st_latency latency, uint32_t count) {
    uint64_t bins[BINS] = {0}, total = 0;
    for (uint32_t age = 0; age < count && age <= window->ended; age++) {
        const uint32_t *own = window->ticks[(window->ended - age) % ST_WINDOW_TICKS].bins[latency];
        for (uint32_t bin = 0; bin < BINS; bin++) {
            bins[bin] += own[bin];
            total += own[bin];
        }
    }
    return (st_percentiles){percentile(bins, total, 50), percentile(bins, total, 90),
                            percentile(bins, total, 99)};
}

void st_window_tick(st_window *window, const st_meter *meter) {
    st_history_point *point = &window->history[window->ended % ST_HISTORY_TICKS];
    for (st_latency latency = 0; latency < ST_LATENCIES; latency++)
        point->latencies[latency] = percentiles_of(window, latency, ST_RATE_TICKS);
    for (st_flow flow = 0; flow < ST_FLOWS; flow++)
        point->rates_per_s[flow] = st_meter_rate_per_s(meter, flow);
    window->ended++;
    memset(present(window), 0, sizeof(tick));
}

st_percentiles st_window_percentiles(const st_window *window, st_latency latency) {
    return percentiles_of(window, latency, ST_WINDOW_TICKS);
}

st_attainment st_window_attainment(const st_window *window) {
    st_attainment all = {0};
    for (uint32_t i = 0; i < ST_WINDOW_TICKS; i++) {
        const st_attainment *own = &window->ticks[i].attainment;
        all.requests += own->requests;
        all.met += own->met;
        all.met_ttft += own->met_ttft;
        all.met_tpot += own->met_tpot;
    }
    return all;
}

const st_history_point *st_window_history(const st_window *window, uint32_t age) {
    if (age >= ST_MIN(window->ended, ST_HISTORY_TICKS))
        return NULL;
    return &window->history[(window->ended - 1 - age) % ST_HISTORY_TICKS];
}
