#include "base/clock.h"

#include <time.h>

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double st_clock_monotonic_s(void) {
    return read_clock(CLOCK_MONOTONIC);
}

double st_clock_epoch_s(void) {
    return read_clock(CLOCK_REALTIME);
}
