/* How fast pages have lately come from a worker's peers.
 *
 * The front stops a worker's fetches when this rate is low, and a prefill worker that fetches
 * nothing measures nothing. So only several slow transfers in a row make it low, and an old rate is
 * not given, so that the front tries a fetch again. */
#pragma once

#include <stdint.h>

enum { ST_RECENT_TRANSFERS = 4, ST_TRANSFER_RATE_LIFE_S = 60 };

/* It begins as zeros. */
typedef struct {
    double pages, seconds; /* of all transfers, with less weight for the older ones */
    double recent_pages_per_s[ST_RECENT_TRANSFERS];
    uint64_t transfers;
    double last_end_s;
} st_transfer_rate;

void st_transfer_rate_observe(st_transfer_rate *rate, uint32_t pages, double began_s,
                              double ended_s);

/* The mean, or the rate of the fastest recent transfer if that is more. It is 0 until there have
 * been ST_RECENT_TRANSFERS, and once the last is ST_TRANSFER_RATE_LIFE_S old. */
double st_transfer_rate_pages_per_s(const st_transfer_rate *rate, double now_s);
