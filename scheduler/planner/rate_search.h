/* The search for goodput: the highest rate at which enough requests meet their objectives. It only
 * says which rate to try next, so a real server and a simulated one are searched alike. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether this many of so many requests are enough. */
static inline bool st_attainment_holds(uint64_t met, uint64_t count) {
    return met * 100 >= count * 90;
}

typedef struct {
    double rate;   /* to try next */
    double held;   /* the highest that has, or 0 */
    double missed; /* the lowest that has, or INFINITY */
    double first, stride, tolerance;
} st_rate_search;

/* It ends when a rate that holds is within `tolerance`, as a share, of one that does not. */
st_rate_search st_rate_search_start(double guess, double tolerance);

/* Takes the outcome at `rate`. False when the search is over, which it also is once every rate has
 * held, or every rate has missed, as far as 16 times from the guess. */
bool st_rate_search_next(st_rate_search *search, bool held);
