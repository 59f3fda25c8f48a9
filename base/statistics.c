#include "base/statistics.h"

#include <math.h>
#include <stdlib.h>

static int ascending(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

void st_samples_sort(st_samples *samples) {
    if (samples->count > 0)
        qsort(samples->items, samples->count, sizeof(double), ascending);
}

double st_samples_percentile(const st_samples *samples, uint32_t percent) {
    if (samples->count == 0)
        return NAN;
    size_t place = percent * (samples->count - 1);
    double below = samples->items[place / 100], above = samples->items[ST_CEIL_DIV(place, 100)];
    return below + (above - below) * (double)(place % 100) / 100;
}
