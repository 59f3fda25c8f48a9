#include "stctl/top/canvas.h"

#include <stdarg.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/utf8.h"
#include "stctl/terminal.h"

enum { GAP = 2 };

uint32_t st_canvas_room(const st_canvas *canvas) {
    return canvas->line_full || canvas->row >= canvas->rows ? 0 : canvas->columns - canvas->column;
}

static uint32_t take_character(st_str *text) {
    st_utf8_char next = st_utf8_next(*text);
    *text = (st_str){text->data + next.length, text->length - next.length};
    return next.code_point == '\n' || next.code_point == '\t' ? ' ' : next.code_point;
}

/* Appends what fits in `room` columns, escaped, and returns how many it takes. */
static uint32_t fit(st_buf *out, st_str text, uint32_t room, bool *cut) {
    st_buf escaped = {0};
    st_output_escape(&escaped, text);
    uint32_t used = 0;
    *cut = false;
    for (st_str rest = st_buf_str(&escaped); rest.length && !*cut;) {
        uint32_t point = take_character(&rest), width = st_terminal_width(point);
        *cut = used + width > room;
        if (!*cut) {
            st_utf8_append(out, point);
            used += width;
        }
    }
    st_buf_free(&escaped);
    return used;
}

void st_canvas_put(st_canvas *canvas, st_style style, st_str text) {
    uint32_t room = st_canvas_room(canvas);
    if (room == 0 || text.length == 0)
        return;
    style = canvas->stale ? ST_STYLE_DIM : style;
    st_buf_puts(&canvas->text, style ? st_output_style(stdout, style) : "");
    canvas->column += fit(&canvas->text, text, room, &canvas->line_full);
    st_buf_puts(&canvas->text, style ? st_output_style(stdout, ST_STYLE_PLAIN) : "");
}

void st_canvas_printf(st_canvas *canvas, st_style style, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    st_canvas_put(canvas, style, st_str_from(text));
}

void st_canvas_cell(st_canvas *canvas, st_style style, int width, st_str text) {
    uint32_t columns = (uint32_t)abs(width);
    canvas->line_full = columns > st_canvas_room(canvas);
    st_buf shown = {0};
    bool cut = false;
    uint32_t padding = columns - fit(&shown, text, columns, &cut);
    st_canvas_repeat(canvas, ST_STYLE_PLAIN, " ", ' ', width > 0 ? padding : 0);
    st_canvas_put(canvas, style, st_buf_str(&shown));
    st_canvas_repeat(canvas, ST_STYLE_PLAIN, " ", ' ', GAP + (width > 0 ? 0 : padding));
    st_buf_free(&shown);
}

void st_canvas_repeat(st_canvas *canvas, st_style style, const char *block, char plain,
                      uint32_t count) {
    st_buf run = {0};
    for (uint32_t i = 0; i < ST_MIN(count, st_canvas_room(canvas)); i++)
        st_buf_append_str(&run, canvas->ascii ? (st_str){&plain, 1} : st_str_from(block));
    st_canvas_put(canvas, style, st_buf_str(&run));
    st_buf_free(&run);
}

void st_canvas_end_line(st_canvas *canvas) {
    if (canvas->row >= canvas->rows)
        return;
    st_buf *text = &canvas->text;
    while (text->length && text->data[text->length - 1] == ' ')
        text->length--;
    canvas->row++;
    st_buf_puts(text, canvas->in_place ? "\033[K" : "");
    st_buf_puts(text, canvas->in_place && canvas->row == canvas->rows ? "" : "\n");
    canvas->column = 0;
    canvas->line_full = false;
}
