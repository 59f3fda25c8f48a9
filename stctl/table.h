/* A JSON array of objects, laid out in columns. */
#pragma once

#include "base/json.h"

/* Where a column's value lies in each object. `inner_key` may be NULL. */
typedef struct {
    const char *heading, *key, *inner_key;
} st_column;

void st_table_append(st_buf *out, const st_column *columns, size_t count, const st_json *rows);

/* A string or a number as it is, a list with commas, and anything else as a dash. */
void st_table_append_value(st_buf *out, const st_json *value);
