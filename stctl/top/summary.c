/* The top of the screen: the cluster as a whole, and each pool. */
#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "stctl/top/figures.h"
#include "stctl/top/view.h"

static const double GOOD_ATTAINMENT = 0.9;

static void draw_title(const st_view *view, st_canvas *canvas) {
    st_canvas_put(canvas, ST_STYLE_BOLD, st_figure_word(view->status, "model"));
    st_canvas_printf(canvas, ST_STYLE_DIM, "  %s  stserve %s, up %s", view->url,
                     st_figure_word(view->status, "version").data,
                     st_figure_ms(st_figure_read(view->live, "uptime_s") * 1e3).text);
    st_canvas_end_line(canvas);
}

static st_style style_of_attainment(double met, double requests) {
    if (!(requests > 0) || isnan(met))
        return ST_STYLE_PLAIN;
    return met >= GOOD_ATTAINMENT * requests ? ST_STYLE_GOOD : ST_STYLE_BAD;
}

static void draw_requests(const st_view *view, st_canvas *canvas) {
    const st_json *attainment = st_json_get(view->live, "attainment");
    double met = st_figure_read(attainment, "met"), all = st_figure_read(attainment, "requests");
    double unplaced = st_figure_read(view->live, "unplaced");
    st_canvas_cell(canvas, ST_STYLE_BOLD, -9, ST_STR("Requests"));
    st_canvas_printf(
        canvas, ST_STYLE_PLAIN, "%s in flight, %s a second",
        st_figure_count(st_figure_read(view->live, "in_flight")).text,
        st_figure_rate(st_figure_read(st_json_get(view->live, "throughput"), "requests_per_s"))
            .text);
    if (unplaced > 0)
        st_canvas_printf(canvas, ST_STYLE_WARNING, ", %s with no worker",
                         st_figure_count(unplaced).text);
    if (all > 0 && !isnan(met)) {
        st_canvas_put(canvas, ST_STYLE_PLAIN, ST_STR("; "));
        st_canvas_printf(canvas, style_of_attainment(met, all), "%s of %s met both objectives",
                         st_figure_share(met, all).text, st_figure_count(all).text);
    }
    st_canvas_end_line(canvas);
}

static void draw_pool(const st_view *view, st_canvas *canvas, const char *role, const char *label,
                      st_style style) {
    double count = 0, ready = 0, running = 0, waiting = 0, used = 0, total = 0;
    ST_JSON_FOREACH (worker, st_json_get(view->status, "workers")) {
        if (!st_str_is(st_figure_word(worker, "role"), role))
            continue;
        count++;
        ready += st_str_is(st_figure_word(worker, "state"), "ready");
        running += st_figure_read(st_json_get(worker, "requests"), "running");
        waiting += st_figure_read(st_json_get(worker, "requests"), "waiting");
        used += st_figure_read(st_json_get(worker, "blocks"), "used");
        total += st_figure_read(st_json_get(worker, "blocks"), "total");
    }
    if (count == 0)
        return;
    st_canvas_cell(canvas, style, -9, st_str_from(label));
    st_canvas_printf(canvas, ready < count ? ST_STYLE_WARNING : ST_STYLE_PLAIN,
                     "%.0f of %.0f ready", ready, count);
    st_canvas_printf(canvas, ST_STYLE_PLAIN, "; %s running, %s waiting; %s of the cache in use",
                     st_figure_count(running).text, st_figure_count(waiting).text,
                     st_figure_share(used, fmax(total, 1)).text);
    st_canvas_end_line(canvas);
}

static void draw_migration(const st_view *view, st_canvas *canvas) {
    const st_json *totals = st_json_get(view->status, "migration");
    const st_json *rates = st_json_get(view->live, "throughput");
    if (st_str_is(st_figure_word(totals, "transport"), "none"))
        return;
    st_canvas_cell(canvas, ST_STYLE_BOLD, -9, ST_STR("Migration"));
    st_canvas_printf(canvas, ST_STYLE_PLAIN, "%s blocks and %sB a second by %s; %s requests in all",
                     st_figure_rate(st_figure_read(rates, "migrated_blocks_per_s")).text,
                     st_figure_count(st_figure_read(rates, "migrated_bytes_per_s")).text,
                     st_figure_word(totals, "transport").data,
                     st_figure_count(st_figure_read(totals, "requests")).text);
    st_canvas_end_line(canvas);
}

void st_view_draw_summary(const st_view *view, st_canvas *canvas) {
    enum { LEAST_ROWS_FOR_POOLS = 16 };
    draw_title(view, canvas);
    draw_requests(view, canvas);
    if (canvas->rows < LEAST_ROWS_FOR_POOLS)
        return;
    draw_pool(view, canvas, "prefill", "Prefill", ST_STYLE_PREFILL);
    draw_pool(view, canvas, "decode", "Decode", ST_STYLE_DECODE);
    draw_pool(view, canvas, "both", "Both", ST_STYLE_BOLD);
    draw_migration(view, canvas);
}

/* A second to a column, the newest last, scaled to the highest that is shown. No block is
 * full, so that rows stay apart. */
static void draw_history(const st_view *view, st_canvas *canvas, const char *group, const char *key,
                         double objective, st_style style) {
    static const char *const BLOCKS[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇"};
    static const char PLAIN[] = "_.-:=+#";
    const st_json *history = st_json_get(view->live, "history"), *first = st_json_first(history);
    for (size_t count = st_json_count(history); count > st_canvas_room(canvas); count--)
        first = st_json_next(first);
    double highest = 0, top_level = (double)strlen(PLAIN) - 1;
    for (const st_json *second = first; second; second = st_json_next(second))
        highest = fmax(highest, st_figure_read(st_json_get(second, group), key));
    for (const st_json *second = first; second; second = st_json_next(second)) {
        double value = st_figure_read(st_json_get(second, group), key);
        size_t level = value > 0 ? (size_t)lround(value / highest * top_level) : 0;
        if (value > 0)
            st_canvas_repeat(canvas, value > objective ? ST_STYLE_BAD : style, BLOCKS[level],
                             PLAIN[level], 1);
        else
            st_canvas_put(canvas, ST_STYLE_PLAIN, ST_STR(" "));
    }
    st_canvas_end_line(canvas);
}

static void draw_latency(const st_view *view, st_canvas *canvas, const char *label, const char *key,
                         const char *met_key, st_style style) {
    static const char *const PERCENTILES[] = {"p50", "p90", "p99"};
    const st_json *attainment = st_json_get(view->live, "attainment");
    double objective = st_figure_read(st_json_get(view->live, "objectives"), key);
    double met = isnan(objective) ? NAN : st_figure_read(attainment, met_key);
    double all = st_figure_read(attainment, "requests");
    st_canvas_cell(canvas, ST_STYLE_BOLD, -9, st_str_from(label));
    for (size_t i = 0; i < ST_COUNT(PERCENTILES); i++) {
        double ms = st_figure_read(st_json_get(view->live, key), PERCENTILES[i]);
        st_figure_cell(canvas, ms > objective ? ST_STYLE_BAD : ST_STYLE_PLAIN, 6, st_figure_ms(ms));
    }
    st_figure_cell(canvas, ST_STYLE_PLAIN, 9, st_figure_ms(objective));
    st_figure_cell(canvas, style_of_attainment(met, all), 4, st_figure_share(met, all));
    draw_history(view, canvas, key, "p90", objective, style);
}

static void draw_tokens(const st_view *view, st_canvas *canvas, const char *label, const char *key,
                        st_style style) {
    st_figure rate = st_figure_rate(st_figure_read(st_json_get(view->live, "throughput"), key));
    st_canvas_cell(canvas, ST_STYLE_BOLD, -9, st_str_from(label));
    st_figure_cell(canvas, ST_STYLE_PLAIN, 6, rate);
    st_canvas_cell(canvas, ST_STYLE_DIM, -31, ST_STR("tokens a second"));
    draw_history(view, canvas, "throughput", key, NAN, style);
}

void st_view_draw_latencies(const st_view *view, st_canvas *canvas) {
    char window[48];
    snprintf(window, sizeof window, "LAST %ss",
             st_figure_count(st_figure_read(view->live, "window_s")).text);
    st_canvas_cell(canvas, ST_STYLE_DIM, -9, st_str_from(window));
    st_canvas_cell(canvas, ST_STYLE_DIM, 6, ST_STR("P50"));
    st_canvas_cell(canvas, ST_STYLE_DIM, 6, ST_STR("P90"));
    st_canvas_cell(canvas, ST_STYLE_DIM, 6, ST_STR("P99"));
    st_canvas_cell(canvas, ST_STYLE_DIM, 9, ST_STR("OBJECTIVE"));
    st_canvas_cell(canvas, ST_STYLE_DIM, 4, ST_STR("MET"));
    st_canvas_cell(canvas, ST_STYLE_DIM, -13, ST_STR("BY THE SECOND"));
    st_canvas_end_line(canvas);
    draw_latency(view, canvas, "TTFT", "ttft_ms", "met_ttft", ST_STYLE_PREFILL);
    draw_latency(view, canvas, "TPOT", "tpot_ms", "met_tpot", ST_STYLE_DECODE);
    draw_tokens(view, canvas, "Prompt", "prompt_tokens_per_s", ST_STYLE_PREFILL);
    draw_tokens(view, canvas, "Generated", "generation_tokens_per_s", ST_STYLE_DECODE);
}
