#include "scheduler/planner/forecast.h"

#include <math.h>
#include <stdlib.h>

#include "base/statistics.h"
#include "scheduler/planner/rate_search.h"
#include "scheduler/simulation/simulation.h"

static const double MESSAGE_S = 2e-4; /* between two processes, waking the reader included */

uint32_t st_topology_ranks(const st_topology *topology) {
    uint32_t ranks = 0;
    for (int role = 0; role < ST_ROLES; role++)
        ranks += topology->pools[role].workers * st_worker_kind_ranks(&topology->pools[role].kind);
    return ranks;
}

uint64_t st_topology_context(const st_topology *topology) {
    uint64_t blocks = UINT32_MAX;
    for (int role = 0; role < ST_ROLES; role++)
        if (topology->pools[role].workers > 0)
            blocks = ST_MIN(blocks, topology->pools[role].kind.blocks);
    return blocks * ST_PLANNED_BLOCK_TOKENS;
}

/* Each rank sends its own part of a block, so the narrower end sets the pace. */
static uint32_t links_abreast(const st_topology *topology) {
    uint32_t links = UINT32_MAX;
    for (int role = 0; role < ST_ROLES; role++)
        if (topology->pools[role].workers > 0)
            links = ST_MIN(links, st_worker_kind_ranks(&topology->pools[role].kind));
    return links;
}

static st_simulated_worker worker_of(const st_scenario *scenario, const st_topology *topology,
                                     st_role role) {
    const st_worker_kind *kind = &topology->pools[role].kind;
    const st_profile *profile = scenario->profile;
    return (st_simulated_worker){.role = role,
                                 .blocks = kind->blocks,
                                 .batcher = {.max_rows = profile->batch.rows,
                                             .max_sequences = profile->batch.sequences,
                                             .tile_rows = profile->batch.tile_rows,
                                             .ttft_s = scenario->ttft_s,
                                             .tpot_s = scenario->tpot_s,
                                             .stages = kind->pipeline_parallel},
                                 .profile = {st_step_times_predict_s, &kind->times},
                                 .message_s = MESSAGE_S,
                                 .send_block_s =
                                     scenario->migration_block_s / links_abreast(topology)};
}

static bool fits(const st_demand *request, uint64_t context) {
    return (uint64_t)request->prompt_tokens + request->output_tokens <= context;
}

/* If none does, keeping track of cached blocks would only slow the simulation. */
static bool any_shares(const st_scenario *scenario) {
    for (uint32_t i = 0; i < scenario->request_count; i++)
        if (scenario->requests[i].block_ids)
            return true;
    return false;
}

static void add_requests(st_simulation *simulation, const st_scenario *scenario, uint64_t context,
                         double rate) {
    for (uint32_t i = 0; i < scenario->request_count; i++) {
        const st_demand *request = &scenario->requests[i];
        uint32_t full_blocks = request->prompt_tokens / ST_PLANNED_BLOCK_TOKENS;
        st_simulated_request given = {.arrival_s = request->arrival / rate,
                                      .prompt_tokens = request->prompt_tokens,
                                      .max_tokens = request->output_tokens,
                                      .block_ids = request->block_ids,
                                      .block_id_count = request->block_ids ? full_blocks : 0};
        if (fits(request, context))
            st_simulation_add_request(simulation, given);
    }
}

static st_forecast score(const st_simulation *simulation, const st_scenario *scenario,
                         uint64_t context, double rate) {
    st_forecast forecast = {.rate = rate, .count = scenario->request_count};
    st_samples ttfts = {0}, tpots = {0};
    for (uint32_t i = 0, number = 0; i < scenario->request_count; i++) {
        const st_demand *request = &scenario->requests[i];
        if (!fits(request, context))
            continue;
        st_outcome seen = st_simulation_outcome(simulation, number++);
        if (seen.ending != ST_ENDING_FINISHED)
            continue;
        double ttft_s = seen.first_token_s - request->arrival / rate;
        double tpot_s = (seen.last_token_s - seen.first_token_s) / ST_MAX(seen.tokens - 1, 1);
        forecast.met_ttft += ttft_s <= scenario->ttft_s;
        forecast.met_tpot += tpot_s <= scenario->tpot_s;
        forecast.met += ttft_s <= scenario->ttft_s && tpot_s <= scenario->tpot_s;
        ST_PUSH(&ttfts, ttft_s);
        if (seen.tokens > 1)
            ST_PUSH(&tpots, tpot_s);
    }
    st_samples_sort(&ttfts);
    st_samples_sort(&tpots);
    forecast.ttft_p90_s = st_samples_percentile(&ttfts, 90);
    forecast.tpot_p90_s = st_samples_percentile(&tpots, 90);
    free(ttfts.items);
    free(tpots.items);
    return forecast;
}

st_forecast st_forecast_at(const st_scenario *scenario, const st_topology *topology, double rate) {
    ST_VECTOR(st_simulated_worker) workers = {0};
    for (int role = 0; role < ST_ROLES; role++)
        for (uint32_t i = 0; i < topology->pools[role].workers; i++)
            ST_PUSH(&workers, worker_of(scenario, topology, (st_role)role));
    st_simulation *simulation =
        st_simulation_create((st_simulation_options){.block_tokens = ST_PLANNED_BLOCK_TOKENS,
                                                     .prefix_reuse = any_shares(scenario),
                                                     .workers = workers.items,
                                                     .worker_count = (uint32_t)workers.count});
    uint64_t context = st_topology_context(topology);
    add_requests(simulation, scenario, context, rate);
    /* With no fault, it gives up only when no token has come for minutes; the rest are misses. */
    st_error ignored;
    st_simulation_run(simulation, &ignored);
    st_forecast forecast = score(simulation, scenario, context, rate);
    st_simulation_free(simulation);
    free(workers.items);
    return forecast;
}

static st_forecast search_on(const st_scenario *scenario, const st_topology *topology,
                             st_rate_search *search, st_forecast best) {
    for (bool more = true; more;) {
        st_forecast forecast = st_forecast_at(scenario, topology, search->rate);
        bool held = st_attainment_holds(forecast.met, forecast.count);
        best = held ? forecast : best;
        more = st_rate_search_next(search, held);
    }
    return best;
}

st_forecast st_forecast_goodput(const st_scenario *scenario, const st_topology *topology,
                                double guess, double tolerance, bool *unbounded) {
    st_rate_search search = st_rate_search_start(guess, tolerance);
    st_forecast none = {.count = scenario->request_count, .ttft_p90_s = NAN, .tpot_p90_s = NAN};
    st_forecast best = search_on(scenario, topology, &search, none);
    *unbounded = isinf(search.missed);
    return best;
}

st_forecast st_forecast_goodput_above(const st_scenario *scenario, const st_topology *topology,
                                      st_forecast held, double tolerance) {
    st_rate_search search = st_rate_search_start(held.rate, tolerance);
    search.stride = 1 + 2 * tolerance;
    st_rate_search_next(&search, true);
    return search_on(scenario, topology, &search, held);
}
