/* What `stctl top` shows, from the replies of /admin/status and /admin/live. */
#pragma once

#include "stctl/top/canvas.h"

typedef struct {
    const st_json *status, *live;
    const char *url;
    const char *trouble; /* why these replies are old, or NULL */
    size_t first_worker; /* how far the list is scrolled; drawing keeps it in range */
    size_t shown_workers;
} st_view;

void st_view_draw(st_view *view, st_canvas *canvas);

/* Its parts. Each table draws its heading and at most `count` rows. */
void st_view_draw_summary(const st_view *view, st_canvas *canvas);
void st_view_draw_latencies(const st_view *view, st_canvas *canvas);
void st_view_draw_workers(const st_view *view, st_canvas *canvas, size_t count);
void st_view_draw_requests(const st_view *view, st_canvas *canvas, size_t count);
