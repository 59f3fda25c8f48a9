/* The answer as text and as JSON. */
#include <math.h>
#include <string.h>

#include "base/version.h"
#include "stctl/plan/plan.h"

static const double CLOSE_CALL = 1.03; /* as near as the search comes */
static const double SHORT_RUN_TTFTS = 30;

static bool is_ranked(const st_plan_question *question) {
    return question->workload.options.rates.count == 0;
}

static bool is_colocated(const st_plan_row *row) {
    return row->topology.pools[ST_ROLE_PREFILL].workers == 0;
}

static bool is_scaled(const st_plan_question *question) {
    st_model_shape shape = ST_MODEL_SHAPE(&question->model);
    return memcmp(&shape, &question->profile.model, sizeof shape) != 0;
}

static double share(const st_forecast *forecast, uint32_t met) {
    return forecast->rate > 0 ? (double)met / forecast->count : NAN;
}

static void write_premises(const st_plan_question *question, const st_plan_answer *answer,
                           st_buf *out) {
    st_hardware hardware = question->hardware;
    st_buf_printf(out, "SIMULATED: %s on %u x %s, %u to a node.\n", question->model_name,
                  hardware.gpus, question->profile.device,
                  ST_MIN(hardware.gpus, hardware.gpus_per_node));
    st_workload_describe(&question->workload, out);
    st_buf_printf(out, "\nStep times were measured on one device%s.\n",
                  is_scaled(question) ? " with another model, and are scaled to this one" : "");
    if (hardware.gpus > 1)
        st_buf_printf(out,
                      "Link speeds are ASSUMED: %g GB/s and %g us within a node, %g GB/s between "
                      "nodes.\n",
                      question->node_link.bytes_per_s / 1e9, question->node_link.latency_s * 1e6,
                      question->network.bytes_per_s / 1e9);
    if (answer->parts > 1)
        st_buf_printf(out, "%u GPUs were simulated, and the result multiplied by %u.\n",
                      hardware.gpus / answer->parts, answer->parts);
}

static void write_row(const st_plan_row *row, int layout_width, st_buf *out) {
    const st_forecast *forecast = &row->forecast;
    uint32_t gpus = st_topology_ranks(&row->topology);
    size_t start = out->length;
    st_plan_write_layout(&row->topology, out);
    st_buf_printf(out, "%*s %5u %10.2f %8.2f", layout_width - (int)(out->length - start), "", gpus,
                  forecast->rate, forecast->rate / gpus);
    if (forecast->rate > 0)
        st_buf_printf(out, " %7.1f %13.0f %13.1f", 100 * share(forecast, forecast->met),
                      forecast->ttft_p90_s * 1e3, fmax(forecast->tpot_p90_s * 1e3, 0));
    st_buf_puts(out, row->unbounded ? "  (every rate held; raise --requests)\n" : "\n");
}

static void write_verdict(const st_plan_answer *answer, st_buf *out) {
    const st_plan_row *best = answer->rows.items, *rival = NULL;
    for (const st_plan_row *row = best; !rival && row < best + answer->rows.count; row++)
        rival = is_colocated(row) != is_colocated(best) ? row : NULL;
    if (!rival || best->forecast.rate == 0)
        return;
    const char *winner = is_colocated(best) ? "Colocating" : "Disaggregating";
    const char *loser = is_colocated(best) ? "disaggregated" : "colocated";
    if (rival->forecast.rate == 0)
        st_buf_printf(out, "\n%s wins: no %s layout meets the objectives.\n", winner, loser);
    else if (best->forecast.rate < rival->forecast.rate * CLOSE_CALL)
        st_buf_puts(out, "\nColocating and disaggregating are too close to call.\n");
    else
        st_buf_printf(out, "\n%s wins, with %.2f times the goodput of the best %s layout.\n",
                      winner, best->forecast.rate / rival->forecast.rate, loser);
}

static void warn_of_a_short_run(const st_plan_question *question, const st_plan_answer *answer,
                                st_buf *out) {
    const st_plan_row *best = answer->rows.items;
    double span_s = (double)best->forecast.count * answer->parts / best->forecast.rate;
    if (!best->unbounded && span_s < SHORT_RUN_TTFTS * question->workload.options.ttft_s)
        st_buf_printf(
            out,
            "\nAt the best rate these requests last only %.3g s, and a queue may still have "
            "been growing.\nRaise --requests to plan for a sustained load.\n",
            span_s);
}

void st_plan_write_text(const st_plan_question *question, const st_plan_answer *answer,
                        st_buf *out) {
    write_premises(question, answer, out);
    if (answer->rows.count == 0)
        return;
    int width = (int)strlen("LAYOUT");
    for (size_t i = 0; i < answer->rows.count; i++) {
        st_buf layout = {0};
        st_plan_write_layout(&answer->rows.items[i].topology, &layout);
        width = ST_MAX(width, (int)layout.length);
        st_buf_free(&layout);
    }
    st_buf_printf(out, "\n%-*s %5s %10s %8s %7s %13s %13s\n", width, "LAYOUT", "GPUS",
                  is_ranked(question) ? "GOODPUT/s" : "RATE/s", "PER GPU", "MET, %", "TTFT p90, ms",
                  "TPOT p90, ms");
    for (size_t i = 0; i < answer->rows.count; i++)
        write_row(&answer->rows.items[i], width, out);
    if (!is_ranked(question))
        return;
    write_verdict(answer, out);
    warn_of_a_short_run(question, answer, out);
}

static void write_number(st_buf *out, const char *key, double value) {
    st_buf_printf(out, ",\"%s\":", key);
    st_json_write_float(out, (float)value);
}

static void write_json_row(const st_plan_question *question, const st_plan_row *row, st_buf *out) {
    const st_forecast *forecast = &row->forecast;
    st_buf_puts(out, "{\"layout\":\"");
    st_plan_write_layout(&row->topology, out);
    st_buf_printf(out, "\",\"colocated\":%s,\"gpus\":%u,\"pools\":[",
                  is_colocated(row) ? "true" : "false", st_topology_ranks(&row->topology));
    for (int role = 0, written = 0; role < ST_ROLES; role++) {
        const st_worker_pool *pool = &row->topology.pools[role];
        if (pool->workers > 0)
            st_buf_printf(out,
                          "%s{\"role\":\"%s\",\"workers\":%u,\"tensor_parallel\":%u,"
                          "\"pipeline_parallel\":%u,\"blocks\":%u}",
                          written++ ? "," : "", st_role_name((st_role)role), pool->workers,
                          pool->kind.tensor_parallel, pool->kind.pipeline_parallel,
                          pool->kind.blocks);
    }
    st_buf_puts(out, "]");
    write_number(out, "rate_per_s", forecast->rate);
    write_number(out, "goodput_per_s",
                 is_ranked(question) && !row->unbounded ? forecast->rate : NAN);
    write_number(out, "attainment", share(forecast, forecast->met));
    write_number(out, "ttft_attainment", share(forecast, forecast->met_ttft));
    write_number(out, "tpot_attainment", share(forecast, forecast->met_tpot));
    write_number(out, "ttft_p90_ms", forecast->ttft_p90_s * 1e3);
    write_number(out, "tpot_p90_ms", forecast->tpot_p90_s * 1e3);
    st_buf_puts(out, "}");
}

void st_plan_write_json(const st_plan_question *question, const st_plan_answer *answer,
                        st_buf *out) {
    st_buf_puts(out, "{\"version\":\"" ST_VERSION "\",\"simulated\":true,\"model\":");
    st_json_write_string(out, st_str_from(question->model_name));
    st_buf_puts(out, ",\"device\":");
    st_json_write_string(out, st_str_from(question->profile.device));
    st_buf_printf(out,
                  ",\"profile_scaled\":%s,\"gpus\":%u,\"gpus_per_node\":%u,\"simulated_gpus\":%u,"
                  "\"assumed\":{\"link_gbs\":%g,\"link_latency_us\":%g,\"network_gbs\":%g},"
                  "\"workload\":",
                  is_scaled(question) ? "true" : "false", question->hardware.gpus,
                  question->hardware.gpus_per_node, question->hardware.gpus / answer->parts,
                  question->node_link.bytes_per_s / 1e9, question->node_link.latency_s * 1e6,
                  question->network.bytes_per_s / 1e9);
    st_workload_write_json(&question->workload, out);
    st_buf_puts(out, ",\"layouts\":[");
    for (size_t i = 0; i < answer->rows.count; i++) {
        st_buf_puts(out, i ? ",\n" : "\n");
        write_json_row(question, &answer->rows.items[i], out);
    }
    st_buf_puts(out, "]}\n");
}
