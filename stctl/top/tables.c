/* The workers and the requests. Columns are in the order of their worth, as a narrow screen loses
 * the last. */
#include <math.h>

#include "base/memory.h"
#include "stctl/table.h"
#include "stctl/top/figures.h"
#include "stctl/top/view.h"

enum { WIDE_COLUMNS = 120, NARROW_BAR = 10, WIDE_BAR = 24, LONGEST_TIMELINE = 60 };

typedef struct {
    const char *word;
    st_style style;
} word_style;

static const word_style STYLES[] = {
    {"prefill", ST_STYLE_PREFILL},  {"decode", ST_STYLE_DECODE},    {"ready", ST_STYLE_GOOD},
    {"starting", ST_STYLE_WARNING}, {"draining", ST_STYLE_WARNING}, {"drained", ST_STYLE_WARNING},
    {"down", ST_STYLE_BAD},         {"failed", ST_STYLE_BAD},       {"migrating", ST_STYLE_WARNING},
    {"finished", ST_STYLE_DIM},     {"abandoned", ST_STYLE_DIM},
};

/* With no row, each cell is its heading. */
static bool draws_heading(st_canvas *canvas, const st_json *row, int width, const char *heading) {
    if (!row)
        st_canvas_cell(canvas, ST_STYLE_DIM, width, st_str_from(heading));
    return !row;
}

static void draw_word(st_canvas *canvas, const st_json *row, int width, const char *heading,
                      const char *key) {
    st_str word = st_figure_word(row, key);
    st_style style = ST_STYLE_PLAIN;
    for (size_t i = 0; i < ST_COUNT(STYLES); i++)
        style = st_str_is(word, STYLES[i].word) ? STYLES[i].style : style;
    if (!draws_heading(canvas, row, width, heading))
        st_canvas_cell(canvas, style, width, word);
}

static void draw_figure(st_canvas *canvas, const st_json *row, int width, const char *heading,
                        st_figure figure) {
    if (!draws_heading(canvas, row, width, heading))
        st_figure_cell(canvas, ST_STYLE_PLAIN, width, figure);
}

static st_figure count_of(const st_json *object, const char *key) {
    return st_figure_count(st_figure_read(object, key));
}

static uint32_t share_of(double part, double whole, uint32_t width) {
    return part > 0 && whole > 0 ? (uint32_t)ceil(fmin(part / whole, 1) * width) : 0;
}

static void draw_cache(st_canvas *canvas, const st_json *worker) {
    static const double NEARLY_FULL = 0.9;
    uint32_t width = canvas->columns >= WIDE_COLUMNS ? WIDE_BAR : NARROW_BAR;
    const st_json *blocks = st_json_get(worker, "blocks");
    double total = st_figure_read(blocks, "total"), used = st_figure_read(blocks, "used");
    double cached = st_figure_read(blocks, "cached");
    draw_figure(canvas, worker, 4, "USED", st_figure_share(used, total));
    canvas->line_full = st_canvas_room(canvas) < width;
    if (!draws_heading(canvas, worker, -(int)width, "KV CACHE")) {
        uint32_t in_use = share_of(used, total, width);
        uint32_t held = ST_MAX(share_of(used + cached, total, width), in_use);
        st_canvas_repeat(canvas, used > NEARLY_FULL * total ? ST_STYLE_WARNING : ST_STYLE_GOOD, "■",
                         '#', in_use);
        st_canvas_repeat(canvas, ST_STYLE_GOOD, "□", '+', held - in_use);
        st_canvas_repeat(canvas, ST_STYLE_DIM, "·", '.', width - held);
        st_canvas_put(canvas, ST_STYLE_PLAIN, ST_STR("  "));
    }
    draw_figure(canvas, worker, 6, "CACHED", st_figure_share(cached, total));
}

static const st_json *find_rates(const st_view *view, const st_json *worker) {
    ST_JSON_FOREACH (rates, st_json_get(view->live, "workers"))
        if (st_str_equal(st_figure_word(rates, "id"), st_figure_word(worker, "id")))
            return rates;
    return NULL;
}

static void draw_worker(const st_view *view, st_canvas *canvas, const st_json *worker) {
    const st_json *requests = st_json_get(worker, "requests"), *rates = find_rates(view, worker);
    draw_word(canvas, worker, -6, "WORKER", "id");
    draw_word(canvas, worker, -7, "ROLE", "role");
    draw_word(canvas, worker, -8, "STATE", "state");
    draw_figure(canvas, worker, 4, "RUN", count_of(requests, "running"));
    draw_figure(canvas, worker, 5, "WAIT", count_of(requests, "waiting"));
    draw_figure(canvas, worker, 8, "PROMPT/S",
                st_figure_rate(st_figure_read(rates, "prompt_tokens_per_s")));
    draw_figure(canvas, worker, 5, "GEN/S",
                st_figure_rate(st_figure_read(rates, "generation_tokens_per_s")));
    draw_cache(canvas, worker);
    draw_figure(canvas, worker, 8, "RESTARTS", count_of(worker, "restarts"));
    st_buf devices = {0};
    st_table_append_value(&devices, st_json_get(worker, "devices"));
    if (st_json_get(worker, "name"))
        st_buf_printf(&devices, " of %s", st_figure_word(worker, "name").data);
    canvas->line_full = st_canvas_room(canvas) < sizeof "DEVICES";
    if (!draws_heading(canvas, worker, -7, "DEVICES"))
        st_canvas_put(canvas, ST_STYLE_PLAIN, st_buf_str(&devices));
    st_buf_free(&devices);
    st_canvas_end_line(canvas);
}

void st_view_draw_workers(const st_view *view, st_canvas *canvas, size_t count) {
    draw_worker(view, canvas, NULL);
    size_t index = 0;
    ST_JSON_FOREACH (worker, st_json_get(view->status, "workers")) {
        if (index >= view->first_worker && index < view->first_worker + count)
            draw_worker(view, canvas, worker);
        index++;
    }
    if (index > 0)
        return;
    st_canvas_put(canvas, ST_STYLE_WARNING, ST_STR("There is no worker yet."));
    st_canvas_end_line(canvas);
}

static const struct {
    const char *key, *block;
    char plain;
    st_style style;
} STAGES[] = {
    {"queue", "·", '.', ST_STYLE_PLAIN},
    {"prefill", "■", '#', ST_STYLE_PREFILL},
    {"migration", "»", '>', ST_STYLE_WARNING},
    {"decode", "━", '=', ST_STYLE_DECODE},
};

static double stages_ms(const st_json *request, size_t count) {
    double ms = 0;
    for (size_t i = 0; i < count; i++)
        ms += fmax(st_figure_read(st_json_get(request, "stages_ms"), STAGES[i].key), 0);
    return ms;
}

static void draw_legend(st_canvas *canvas) {
    enum { LEGEND_COLUMNS = 40 };
    if (st_canvas_room(canvas) < LEGEND_COLUMNS) {
        st_canvas_cell(canvas, ST_STYLE_DIM, -8, ST_STR("TIMELINE"));
        return;
    }
    for (size_t i = 0; i < ST_COUNT(STAGES); i++) {
        st_canvas_repeat(canvas, STAGES[i].style, STAGES[i].block, STAGES[i].plain, 1);
        st_canvas_printf(canvas, ST_STYLE_DIM, " %s ", STAGES[i].key);
    }
}

static void draw_timeline(st_canvas *canvas, const st_json *request, double longest_ms) {
    uint32_t width = ST_MIN(st_canvas_room(canvas), LONGEST_TIMELINE), drawn = 0;
    if (st_json_get(request, "error")) {
        st_canvas_put(canvas, ST_STYLE_BAD, st_figure_word(request, "error"));
        return;
    }
    for (size_t i = 0; i < ST_COUNT(STAGES) && longest_ms > 0; i++) {
        uint32_t end = (uint32_t)lround(stages_ms(request, i + 1) / longest_ms * width);
        st_canvas_repeat(canvas, STAGES[i].style, STAGES[i].block, STAGES[i].plain, end - drawn);
        drawn = end;
    }
}

static void draw_latency(const st_view *view, st_canvas *canvas, const st_json *request,
                         const char *heading, const char *key) {
    double ms = st_figure_read(request, key);
    bool late = ms > st_figure_read(st_json_get(view->live, "objectives"), key);
    if (!draws_heading(canvas, request, 6, heading))
        st_figure_cell(canvas, late ? ST_STYLE_BAD : ST_STYLE_PLAIN, 6, st_figure_ms(ms));
}

/* A wide screen has the whole id, which `stctl cancel` takes. */
static void draw_request(const st_view *view, st_canvas *canvas, const st_json *request,
                         double longest_ms) {
    enum { COLUMNS_FOR_WORKERS = 100, COLUMNS_FOR_WHOLE_IDS = 150 };
    draw_word(canvas, request, canvas->columns >= COLUMNS_FOR_WHOLE_IDS ? -32 : -8, "REQUEST",
              "id");
    draw_word(canvas, request, -9, "STATE", "state");
    draw_figure(canvas, request, 6, "PROMPT", count_of(request, "prompt_tokens"));
    draw_figure(canvas, request, 5, "GEN", count_of(request, "completion_tokens"));
    draw_latency(view, canvas, request, "TTFT", "ttft_ms");
    draw_latency(view, canvas, request, "TPOT", "tpot_ms");
    if (canvas->columns >= COLUMNS_FOR_WORKERS) {
        draw_word(canvas, request, -4, "FROM", "prefill_worker");
        draw_word(canvas, request, -4, "TO", "decode_worker");
    }
    canvas->line_full = st_canvas_room(canvas) < sizeof "TIMELINE";
    if (request)
        draw_timeline(canvas, request, longest_ms);
    else
        draw_legend(canvas);
    st_canvas_end_line(canvas);
}

void st_view_draw_requests(const st_view *view, st_canvas *canvas, size_t count) {
    const st_json *first = st_json_first(st_json_get(view->live, "requests")), *end = first;
    double longest_ms = 0;
    for (size_t i = 0; end && i < count; i++, end = st_json_next(end))
        longest_ms = fmax(longest_ms, stages_ms(end, ST_COUNT(STAGES)));
    if (first)
        draw_request(view, canvas, NULL, 0);
    for (const st_json *request = first; request != end; request = st_json_next(request))
        draw_request(view, canvas, request, longest_ms);
}
