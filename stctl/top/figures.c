#include "stctl/top/figures.h"

#include <math.h>
#include <stdarg.h>

ST_PRINTF(1) static st_figure figure_of(const char *format, ...) {
    st_figure figure;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(figure.text, sizeof figure.text, format, arguments);
    va_end(arguments);
    return figure;
}

double st_figure_read(const st_json *object, const char *key) {
    double value = NAN;
    st_json_number(st_json_get(object, key), &value);
    return value;
}

st_str st_figure_word(const st_json *object, const char *key) {
    st_str text = ST_STR("-");
    st_json_string(st_json_get(object, key), &text);
    return text;
}

st_figure st_figure_count(double value) {
    if (isnan(value))
        return figure_of("-");
    if (value < 9999.5)
        return figure_of("%.0f", value);
    const char *prefix = "kMGT";
    for (value /= 1e3; value >= 999.5 && prefix[1]; prefix++)
        value /= 1e3;
    return figure_of(value < 99.95 ? "%.1f%c" : "%.0f%c", value, *prefix);
}

st_figure st_figure_rate(double value) {
    return value > 0 && value < 9.95 ? figure_of("%.1f", value) : st_figure_count(value);
}

st_figure st_figure_ms(double ms) {
    double seconds = floor(ms / 1e3), minutes = floor(seconds / 60), hours = floor(minutes / 60);
    if (isnan(ms))
        return figure_of("-");
    if (ms < 999.5)
        return figure_of(ms < 99.95 ? "%.1fms" : "%.0fms", ms);
    if (seconds < 60)
        return figure_of("%.2fs", ms / 1e3);
    if (minutes < 60)
        return figure_of("%.0fm%02.0fs", minutes, fmod(seconds, 60));
    if (hours < 24)
        return figure_of("%.0fh%02.0fm", hours, fmod(minutes, 60));
    return figure_of("%.0fd%02.0fh", floor(hours / 24), fmod(hours, 24));
}

/* Rounded down, so that 100% means all. */
st_figure st_figure_share(double part, double whole) {
    return whole > 0 && !isnan(part) ? figure_of("%.0f%%", floor(100 * part / whole))
                                     : figure_of("-");
}

void st_figure_cell(st_canvas *canvas, st_style style, int width, st_figure figure) {
    st_canvas_cell(canvas, style, width, st_str_from(figure.text));
}
