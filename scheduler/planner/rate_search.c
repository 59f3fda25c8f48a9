#include "scheduler/planner/rate_search.h"

#include <math.h>

static const double FIRST_STRIDE = 1.12, LONGEST_STRIDE = 2, REACH = 16;

st_rate_search st_rate_search_start(double guess, double tolerance) {
    return (st_rate_search){.rate = guess,
                            .missed = INFINITY,
                            .first = guess,
                            .stride = FIRST_STRIDE,
                            .tolerance = tolerance};
}

bool st_rate_search_next(st_rate_search *search, bool held) {
    *(held ? &search->held : &search->missed) = search->rate;
    if (search->held > 0 && isfinite(search->missed)) {
        search->rate = sqrt(search->held * search->missed);
        return search->missed > search->held * (1 + search->tolerance);
    }
    search->rate *= held ? search->stride : 1 / search->stride;
    search->stride = fmin(search->stride * search->stride, LONGEST_STRIDE);
    return search->rate <= search->first * REACH && search->rate >= search->first / REACH;
}
