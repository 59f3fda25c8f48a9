/* Charts as inline SVG. Their text is the program's own, so none of it is escaped. */
#pragma once

#include "base/text.h"

typedef struct {
    double least, most, step;
    bool logarithmic;
    const char *title;
} st_axis;

/* Both have round bounds that take the values in. */
st_axis st_axis_linear(const char *title, double least, double most);
st_axis st_axis_logarithmic(const char *title, double least, double most);

typedef struct {
    st_buf *out;
    st_axis x, y; /* with no title, `y` counts rows of bars from the top */
} st_chart;

typedef struct {
    double x, y;
} st_point;

void st_chart_begin(const st_chart *chart, const char *title);
/* A dotted line stays visible on top of a band that has the same points. */
typedef enum { ST_LINE_PLAIN, ST_LINE_DOTTED, ST_LINE_BAND } st_line_style;

void st_chart_line(const st_chart *chart, const st_point *points, size_t count, const char *colour,
                   st_line_style style);
/* A dashed line across the chart, at a value of x or else of y. */
void st_chart_rule(const st_chart *chart, bool of_x, double value, const char *label);
void st_chart_bar(const st_chart *chart, size_t row, double from, double to, const char *colour);
void st_chart_row_label(const st_chart *chart, size_t row, const char *label);
/* Ends the drawing. The key's entries follow, and then st_chart_end. */
void st_chart_begin_key(const st_chart *chart);
void st_chart_key(const st_chart *chart, const char *colour, const char *label);
void st_chart_end(const st_chart *chart);
