/* Lines of styled text that never pass a given width. No control character of the text survives. */
#pragma once

#include "stctl/output.h"

typedef struct {
    st_buf text;
    uint32_t rows, columns; /* what does not fit is dropped */
    uint32_t row, column;   /* where the next text goes */
    bool in_place;          /* it overwrites a screen, and so ends with no newline */
    bool ascii;             /* the terminal may lack block characters */
    bool stale;             /* everything is dim */
    bool line_full;
} st_canvas;

void st_canvas_put(st_canvas *canvas, st_style style, st_str text);
ST_PRINTF(3) void st_canvas_printf(st_canvas *canvas, st_style style, const char *format, ...);

/* A table's cell and the gap after it; a negative width aligns it left. A cell that does not fit
 * is left out whole, with the rest of its line: half a number would mislead. */
void st_canvas_cell(st_canvas *canvas, st_style style, int width, st_str text);

/* `count` of a block character, or of `plain` where there is only ASCII. */
void st_canvas_repeat(st_canvas *canvas, st_style style, const char *block, char plain,
                      uint32_t count);

/* The columns left on this line. */
uint32_t st_canvas_room(const st_canvas *canvas);
void st_canvas_end_line(st_canvas *canvas);
