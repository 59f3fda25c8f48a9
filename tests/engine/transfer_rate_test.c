#include <criterion/criterion.h>

#include "engine/kv/transfer_rate.h"

static st_transfer_rate rate;
static double now_s;

static double after(int transfers, uint32_t pages, double seconds) {
    for (int i = 0; i < transfers; i++) {
        st_transfer_rate_observe(&rate, pages, now_s, now_s + seconds);
        now_s += seconds;
    }
    return st_transfer_rate_pages_per_s(&rate, now_s);
}

Test(transfer_rate, the_first_transfers_decide_nothing_if_they_stall) {
    cr_expect_eq(after(ST_RECENT_TRANSFERS - 1, 10, 5), 0);
    cr_expect_float_eq(after(1, 10, 0.01), 1000, 1e-6);
}

Test(transfer_rate, stalls_leave_the_rate_of_a_fast_link_until_they_are_the_rule) {
    after(20, 10, 0.01);
    cr_expect_float_eq(after(ST_RECENT_TRANSFERS - 1, 10, 5), 1000, 1e-6);
    cr_expect_lt(after(1, 10, 5), 10);
}

Test(transfer_rate, a_slow_link_is_seen_to_be_slow) {
    cr_expect_float_eq(after(ST_RECENT_TRANSFERS, 10, 5), 2, 1e-6);
}

Test(transfer_rate, a_low_rate_lapses_and_one_transfer_then_confirms_or_corrects_it) {
    after(ST_RECENT_TRANSFERS, 10, 5);
    now_s += ST_TRANSFER_RATE_LIFE_S;
    cr_expect_eq(after(0, 0, 0), 0);
    cr_expect_float_eq(after(1, 10, 5), 2, 1e-6);
    now_s += ST_TRANSFER_RATE_LIFE_S;
    cr_expect_float_eq(after(1, 10, 0.01), 1000, 1e-3);
}

Test(transfer_rate, the_latency_of_small_transfers_does_not_hide_what_large_ones_showed) {
    after(4, 1000, 0.1);
    cr_expect_gt(after(ST_RECENT_TRANSFERS, 1, 0.01), 5000);
}
