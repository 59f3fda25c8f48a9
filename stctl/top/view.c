/* Shares the screen's rows out. The workers come first, and the requests get what is left. */
#include "stctl/top/view.h"

#include "base/memory.h"

enum { LEAST_ROWS_FOR_GAPS = 20, LEAST_ROWS_FOR_LATENCIES = 11, MOST_PRINTED_REQUESTS = 10 };

static void leave_gap(st_canvas *canvas) {
    if (canvas->rows >= LEAST_ROWS_FOR_GAPS)
        st_canvas_end_line(canvas);
}

/* Below the table's heading and above the last line. */
static size_t rows_left(const st_canvas *canvas) {
    return canvas->rows - ST_MIN(canvas->rows, canvas->row + 2);
}

static void draw_last_line(const st_view *view, st_canvas *canvas, size_t workers) {
    while (canvas->row + 1 < canvas->rows)
        st_canvas_end_line(canvas);
    st_canvas_printf(canvas, ST_STYLE_DIM, "q quits");
    if (view->shown_workers > 0 && view->shown_workers < workers)
        st_canvas_printf(canvas, ST_STYLE_DIM, "; the arrows scroll workers %zu-%zu of %zu",
                         view->first_worker + 1, view->first_worker + view->shown_workers, workers);
    st_canvas_end_line(canvas);
}

void st_view_draw(st_view *view, st_canvas *canvas) {
    if (view->trouble) {
        st_canvas_printf(canvas, ST_STYLE_BAD, "Reconnecting: %s", view->trouble);
        st_canvas_end_line(canvas);
        canvas->stale = true;
    }
    st_view_draw_summary(view, canvas);
    leave_gap(canvas);
    if (canvas->rows >= LEAST_ROWS_FOR_LATENCIES)
        st_view_draw_latencies(view, canvas);
    leave_gap(canvas);
    size_t workers = st_json_count(st_json_get(view->status, "workers"));
    view->shown_workers = ST_MIN(workers, ST_MAX(rows_left(canvas), 1));
    view->first_worker = ST_MIN(view->first_worker, workers - view->shown_workers);
    st_view_draw_workers(view, canvas, view->shown_workers);
    if (rows_left(canvas) > 0)
        leave_gap(canvas);
    if (rows_left(canvas) > 0)
        st_view_draw_requests(view, canvas,
                              canvas->in_place ? rows_left(canvas) : MOST_PRINTED_REQUESTS);
    if (canvas->in_place)
        draw_last_line(view, canvas, workers);
}
