/* The two clocks, in seconds. */
#pragma once

double st_clock_monotonic_s(void);
double st_clock_epoch_s(void);
