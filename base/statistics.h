/* Percentiles of a set of measurements. */
#pragma once

#include <stdint.h>

#include "base/memory.h"

typedef ST_VECTOR(double) st_samples;

void st_samples_sort(st_samples *samples);
/* Of sorted samples, interpolating between neighbours. NaN if there are none. */
double st_samples_percentile(const st_samples *samples, uint32_t percent);
