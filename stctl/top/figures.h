/* Numbers from the server, written to fit a narrow column. A missing one is NAN, and shows as "-".
 */
#pragma once

#include "stctl/top/canvas.h"

typedef struct {
    char text[32];
} st_figure;

double st_figure_read(const st_json *object, const char *key);
/* A member's text, or "-". */
st_str st_figure_word(const st_json *object, const char *key);

st_figure st_figure_count(double value); /* 7, 12.3k */
st_figure st_figure_rate(double value);  /* 0.4, 812, 12.3k */
st_figure st_figure_ms(double ms);       /* 4.2ms, 1.20s, 3m05s */
st_figure st_figure_share(double part, double whole);

void st_figure_cell(st_canvas *canvas, st_style style, int width, st_figure figure);
