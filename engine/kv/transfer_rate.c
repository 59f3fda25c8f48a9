#include "engine/kv/transfer_rate.h"

#include <math.h>

static const double MEMORY = 0.9; /* the weight that earlier transfers keep */
static const double LEAST_S = 1e-6;

void st_transfer_rate_observe(st_transfer_rate *rate, uint32_t pages, double began_s,
                              double ended_s) {
    double seconds = fmax(ended_s - began_s, LEAST_S);
    rate->last_end_s = ended_s;
    rate->pages = rate->pages * MEMORY + pages;
    rate->seconds = rate->seconds * MEMORY + seconds;
    rate->recent_pages_per_s[rate->transfers++ % ST_RECENT_TRANSFERS] = pages / seconds;
}

double st_transfer_rate_pages_per_s(const st_transfer_rate *rate, double now_s) {
    if (rate->transfers < ST_RECENT_TRANSFERS ||
        now_s >= rate->last_end_s + ST_TRANSFER_RATE_LIFE_S)
        return 0;
    double most = rate->pages / rate->seconds;
    for (int i = 0; i < ST_RECENT_TRANSFERS; i++)
        most = fmax(most, rate->recent_pages_per_s[i]);
    return most;
}
