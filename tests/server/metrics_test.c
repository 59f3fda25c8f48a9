#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/random.h"
#include "base/statistics.h"
#include "server/metrics/store.h"
#include "server/metrics/timeline.h"
#include "server/metrics/window.h"

Test(window, percentiles_are_those_of_the_last_minute) {
    enum { TICKS = 150, EACH = 5, KEPT = ST_WINDOW_TICKS * EACH };
    st_window *window = st_window_create();
    double values[TICKS * EACH], kept[KEPT];
    for (uint32_t i = 0; i < ST_COUNT(values); i++) {
        if (i > 0 && i % EACH == 0)
            st_window_tick(window, &(st_meter){0});
        values[i] = 1e-5 * exp2((double)(st_random_bits(1, i) % 20000) / 1000 + i / 100.0);
        st_window_add_latency(window, ST_LATENCY_TTFT, values[i]);
        st_window_tally(window)->requests++;
    }
    memcpy(kept, values + ST_COUNT(values) - KEPT, sizeof kept);
    st_samples_sort(&(st_samples){kept, KEPT, KEPT});
    st_percentiles got = st_window_percentiles(window, ST_LATENCY_TTFT);
    cr_expect_float_eq(got.p50 / kept[KEPT * 50 / 100 - 1], 1, 0.022);
    cr_expect_float_eq(got.p90 / kept[KEPT * 90 / 100 - 1], 1, 0.022);
    cr_expect_float_eq(got.p99 / kept[KEPT * 99 / 100 - 1], 1, 0.022);
    cr_expect(isnan(st_window_percentiles(window, ST_LATENCY_TPOT).p50));
    cr_expect_eq(st_window_attainment(window).requests, KEPT);
    free(window);
}

Test(window, extreme_latencies_land_in_the_end_bins) {
    st_window *window = st_window_create();
    st_window_add_latency(window, ST_LATENCY_TPOT, 0);
    st_window_add_latency(window, ST_LATENCY_TPOT, 1e9);
    st_percentiles got = st_window_percentiles(window, ST_LATENCY_TPOT);
    cr_expect(got.p50 > 0 && got.p50 < 2e-6 && got.p99 > 3600);
    free(window);
}

Test(window, the_history_keeps_rates_by_the_time_that_really_passed) {
    st_window *window = st_window_create();
    st_meter meter = {0};
    cr_expect(!st_window_history(window, 0) && st_meter_rate_per_s(&meter, ST_FLOW_REQUESTS) == 0);
    for (uint32_t tick = 1; tick <= 200; tick++) {
        meter.amounts[ST_FLOW_REQUESTS] += tick;
        st_meter_tick(&meter, 2);
        st_window_tick(window, &meter);
    }
    for (uint32_t age = 0; age < ST_HISTORY_TICKS; age++)
        cr_expect_eq(st_window_history(window, age)->rates_per_s[ST_FLOW_REQUESTS],
                     (198.0 - age) / 2);
    cr_expect_null(st_window_history(window, ST_HISTORY_TICKS));
    free(window);
}

/* Issued at 0; begun at 1, tokens at 3, 8 and 10, migrated at 7; by a worker's clock plus `skew_s`.
 */
static st_stages stages_at(size_t tokens, double now_s, double skew_s) {
    static const double EPOCH_S = 1e9;
    st_output_token made[] = {{.monotonic_s = 3}, {.monotonic_s = 8}, {.monotonic_s = 10}};
    st_request request = {.issued_s = EPOCH_S};
    st_choice choice = {.request = &request,
                        .tokens = {made, tokens, tokens},
                        .last_worker = tokens > 1,
                        .finish = tokens == ST_COUNT(made) ? ST_FINISH_LENGTH : ST_FINISH_NONE};
    if (now_s >= 1)
        choice.events_s[ST_LIFETIME_CONTEXT_BEGIN] = EPOCH_S + 1 + skew_s;
    if (now_s >= 7)
        choice.events_s[ST_LIFETIME_MIGRATION_END] = EPOCH_S + 7 + skew_s;
    return st_choice_stages(&choice, now_s);
}

static void expect_stages(st_stages got, st_stages expected) {
    cr_expect_eq(got.reached, expected.reached);
    for (int stage = 0; stage < ST_STAGES; stage++)
        cr_expect_eq(got.seconds[stage], expected.seconds[stage], "stage %d", stage);
}

Test(timeline, the_present_stage_runs_until_now) {
    expect_stages(stages_at(0, 0.5, 0), (st_stages){{0.5}, ST_STAGE_QUEUE});
    expect_stages(stages_at(0, 2, 0), (st_stages){{1, 1}, ST_STAGE_PREFILL});
    expect_stages(stages_at(1, 5, 0), (st_stages){{1, 2, 2}, ST_STAGE_MIGRATION});
    expect_stages(stages_at(1, 7.5, 0), (st_stages){{1, 2, 4, 0.5}, ST_STAGE_DECODE});
    expect_stages(stages_at(3, 99, 0), (st_stages){{1, 2, 4, 3}, ST_STAGE_DECODE});
}

Test(timeline, a_workers_wrong_clock_changes_no_total) {
    expect_stages(stages_at(3, 99, 500), (st_stages){{3, 0, 5, 2}, ST_STAGE_DECODE});
    expect_stages(stages_at(3, 99, -500), (st_stages){{0, 3, 0, 7}, ST_STAGE_DECODE});
}

/* Its client leaves after 100 s. The first choice got a token in 1 s, and the second as given. */
static st_attainment abandon(double ttft_ms, bool second_began) {
    st_config config = {.slo = {.enabled = true, .ttft_ms = ttft_ms, .tpot_ms = 1000}};
    st_metrics *metrics = st_metrics_create(&config);
    st_request *request = st_request_create();
    request->issued_monotonic_s -= 100;
    request->n = 2;
    ST_PUSH(&request->prompts, (st_prompt){0});
    st_request_open(request);
    for (uint32_t i = 0; i < 1u + second_began; i++)
        ST_PUSH(&request->choices[i].tokens,
                (st_output_token){.monotonic_s = request->issued_monotonic_s + 1});
    st_metrics_note_request(metrics, request, NULL);
    st_attainment attainment = metrics->attainment;
    st_request_free(request);
    st_metrics_free(metrics);
    return attainment;
}

Test(metrics, an_abandoned_request_misses_if_any_choice_is_overdue) {
    st_attainment overdue = abandon(2e3, false);
    cr_expect_eq(overdue.requests, 1);
    cr_expect_eq(overdue.met_ttft, 0);
    cr_expect_eq(abandon(2e3, true).requests, 0);
    cr_expect_eq(abandon(1e9, false).requests, 0);
}
