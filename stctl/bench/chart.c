#include "stctl/bench/chart.h"

#include <math.h>

enum { WIDTH = 520, HEIGHT = 300, LEFT = 78, RIGHT = 500, TOP = 18, BOTTOM = 252, TICKS = 7 };
static const double THICKEST_BAR = 36;

st_axis st_axis_linear(const char *title, double least, double most) {
    least = least < most ? least : 0;
    most = most > 0 ? most : 1;
    double rough = (most - least) / TICKS, unit = pow(10, floor(log10(rough))),
           steps = rough / unit;
    double step = unit * (steps <= 1 ? 1 : steps <= 2 ? 2 : steps <= 5 ? 5 : 10);
    return (st_axis){.least = floor(least / step) * step,
                     .most = ceil(most / step) * step,
                     .step = step,
                     .title = title};
}

st_axis st_axis_logarithmic(const char *title, double least, double most) {
    double low = floor(log10(least)), high = fmax(ceil(log10(most)), low + 1);
    return (st_axis){.least = low, .most = high, .step = 1, .logarithmic = true, .title = title};
}

static double share(st_axis axis, double value) {
    value = axis.logarithmic ? log10(value) : value;
    return fmin(fmax((value - axis.least) / (axis.most - axis.least), 0), 1);
}

static double left_of(const st_chart *chart, double x) {
    return LEFT + share(chart->x, x) * (RIGHT - LEFT);
}

static double top_of(const st_chart *chart, double y) {
    return BOTTOM - share(chart->y, y) * (BOTTOM - TOP);
}

static void draw_across(const st_chart *chart, bool of_x, double value, const char *class) {
    if (of_x)
        st_buf_printf(chart->out, "<path class=\"%s\" d=\"M%.1f %dV%d\"/>", class,
                      left_of(chart, value), TOP, BOTTOM);
    else
        st_buf_printf(chart->out, "<path class=\"%s\" d=\"M%d %.1fH%d\"/>", class, LEFT,
                      top_of(chart, value), RIGHT);
}

static void draw_text(const st_chart *chart, double x, double y, const char *anchor,
                      const char *text) {
    st_buf_printf(chart->out, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"%s\">%s</text>", x, y,
                  anchor, text);
}

static void draw_tick(const st_chart *chart, bool of_x, double value) {
    char label[32];
    snprintf(label, sizeof label, "%.8g", value);
    draw_across(chart, of_x, value, "grid");
    if (of_x)
        draw_text(chart, left_of(chart, value), BOTTOM + 17, "middle", label);
    else
        draw_text(chart, LEFT - 8, top_of(chart, value) + 4, "end", label);
}

static void draw_ticks(const st_chart *chart, bool of_x) {
    st_axis axis = of_x ? chart->x : chart->y;
    long count = lround((axis.most - axis.least) / axis.step);
    for (long i = 0; i <= count; i++) {
        double place = axis.least + (double)i * axis.step;
        draw_tick(chart, of_x, axis.logarithmic ? pow(10, place) : place);
        if (axis.logarithmic && i < count && count <= 3) {
            draw_tick(chart, of_x, 2 * pow(10, place));
            draw_tick(chart, of_x, 5 * pow(10, place));
        }
    }
}

void st_chart_begin(const st_chart *chart, const char *title) {
    st_buf_printf(chart->out,
                  "<figure><h2>%s</h2><svg viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"%s\">",
                  title, WIDTH, HEIGHT, title);
    draw_ticks(chart, true);
    draw_text(chart, (LEFT + RIGHT) / 2.0, HEIGHT - 10, "middle", chart->x.title);
    if (!chart->y.title)
        return;
    draw_ticks(chart, false);
    st_buf_puts(chart->out, "<g transform=\"rotate(-90)\">");
    draw_text(chart, -(TOP + BOTTOM) / 2.0, 30, "middle", chart->y.title);
    st_buf_puts(chart->out, "</g>");
}

void st_chart_line(const st_chart *chart, const st_point *points, size_t count, const char *colour,
                   st_line_style style) {
    st_buf_printf(chart->out, "<polyline%s stroke=\"%s\" points=\"",
                  style == ST_LINE_BAND ? " class=\"band\"" : "", colour);
    for (size_t i = 0; i < count; i++)
        st_buf_printf(chart->out, "%.1f,%.1f ", left_of(chart, points[i].x),
                      top_of(chart, points[i].y));
    st_buf_puts(chart->out, "\"/>");
    for (size_t i = 0; style == ST_LINE_DOTTED && i < count; i++)
        st_buf_printf(chart->out,
                      "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3.5\" fill=\"%s\">"
                      "<title>%.4g: %.4g</title></circle>",
                      left_of(chart, points[i].x), top_of(chart, points[i].y), colour, points[i].x,
                      points[i].y);
}

void st_chart_rule(const st_chart *chart, bool of_x, double value, const char *label) {
    draw_across(chart, of_x, value, "rule");
    if (of_x)
        draw_text(chart, fmin(left_of(chart, value), RIGHT - 20), TOP - 8, "middle", label);
    else
        draw_text(chart, LEFT + 6, top_of(chart, value) + 14, "start", label);
}

static double row_middle(const st_chart *chart, size_t row) {
    return TOP + ((double)row + 0.5) * (BOTTOM - TOP) / chart->y.most;
}

void st_chart_bar(const st_chart *chart, size_t row, double from, double to, const char *colour) {
    double height = fmin(0.7 * (BOTTOM - TOP) / chart->y.most, THICKEST_BAR);
    st_buf_printf(chart->out,
                  "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" fill=\"%s\">"
                  "<title>%.4g</title></rect>",
                  left_of(chart, from), row_middle(chart, row) - height / 2,
                  left_of(chart, to) - left_of(chart, from), height, colour, to - from);
}

void st_chart_row_label(const st_chart *chart, size_t row, const char *label) {
    draw_text(chart, LEFT - 8, row_middle(chart, row) + 4, "end", label);
}

void st_chart_begin_key(const st_chart *chart) {
    st_buf_puts(chart->out, "</svg><figcaption>");
}

void st_chart_key(const st_chart *chart, const char *colour, const char *label) {
    st_buf_printf(chart->out, "<span><i style=\"background:%s\"></i>%s</span> ", colour, label);
}

void st_chart_end(const st_chart *chart) {
    st_buf_puts(chart->out, "</figcaption></figure>\n");
}
