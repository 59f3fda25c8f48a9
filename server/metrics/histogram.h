/* Counts of values in fixed buckets, as Prometheus takes them. */
#pragma once

#include <stdint.h>

enum { ST_MAX_BUCKETS = 24 };

typedef struct {
    uint64_t counts[ST_MAX_BUCKETS]; /* each bucket's own */
    double sum;
} st_histogram;

/* `bounds` holds the buckets' upper bounds, which rise and end with INFINITY. */
static inline void st_histogram_add(st_histogram *histogram, const double *bounds, double value) {
    uint32_t bucket = 0;
    while (value > bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += value;
}
