#include "stctl/table.h"

#include <stdlib.h>

#include "base/memory.h"

void st_table_append_value(st_buf *out, const st_json *value) {
    st_str text = ST_STR("-");
    if (st_json_count(value) == 0) {
        if (!st_json_string(value, &text))
            st_json_number_source(value, &text);
        st_buf_append_str(out, text);
    }
    ST_JSON_FOREACH (item, value) {
        st_table_append_value(out, item);
        st_buf_puts(out, st_json_next(item) ? "," : "");
    }
}

/* Without a row, it is the heading. Returns how wide it is. */
static int append_cell(st_buf *out, const st_column *c, const st_json *row) {
    size_t before = out->length;
    const st_json *value = st_json_get(row, c->key);
    if (row)
        st_table_append_value(out, c->inner_key ? st_json_get(value, c->inner_key) : value);
    else
        st_buf_puts(out, c->heading);
    return (int)(out->length - before);
}

static void append_row(st_buf *out, const st_column *columns, size_t count, const int *widths,
                       const st_json *row) {
    for (size_t i = 0; i < count; i++) {
        int padding = widths[i] - append_cell(out, &columns[i], row) + 2;
        st_buf_printf(out, "%*s", i + 1 < count ? padding : 0, "");
    }
    st_buf_puts(out, "\n");
}

void st_table_append(st_buf *out, const st_column *columns, size_t count, const st_json *rows) {
    int *widths = st_alloc(count, sizeof *widths);
    st_buf scratch = {0};
    for (size_t i = 0; i < count; i++) {
        widths[i] = append_cell(&scratch, &columns[i], NULL);
        ST_JSON_FOREACH (row, rows) {
            int width = append_cell(&scratch, &columns[i], row);
            widths[i] = ST_MAX(widths[i], width);
        }
    }
    st_buf_free(&scratch);
    append_row(out, columns, count, widths, NULL);
    ST_JSON_FOREACH (row, rows)
        append_row(out, columns, count, widths, row);
    free(widths);
}
