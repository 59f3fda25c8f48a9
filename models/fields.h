/* Typed reading of a JSON object's members. The first mistake is kept and later reads are
 * harmless, so a run of reads needs one check of `failed` at its end. Null means absent. */
#pragma once

#include "base/json.h"

typedef struct {
    const st_json *object;
    st_error *error;
    bool failed;
} st_fields;

/* Records a mistake, unless one came before. */
ST_PRINTF(2) void st_fields_fail(st_fields *fields, const char *format, ...);

/* The member, or NULL when it is absent or (a mistake) of another type. */
const st_json *st_fields_get(st_fields *fields, const char *key, st_json_type type);
/* The same, but its absence is a mistake too. */
const st_json *st_fields_require(st_fields *fields, const char *key, st_json_type type);

/* For the few members that transformers reads differently when they are null. */
bool st_fields_is_null(const st_fields *fields, const char *key);

bool st_fields_flag(st_fields *fields, const char *key, bool fallback);
/* With no `fallback` the member is required. */
st_str st_fields_string(st_fields *fields, const char *key, const char *fallback);
/* A number above 0. With a `fallback` of 0 the member is required. */
double st_fields_positive(st_fields *fields, const char *key, double fallback);
/* A whole number from 1 to `max`; 1 after a mistake. With a `fallback` of 0 it is required. */
uint32_t st_fields_count(st_fields *fields, const char *key, uint32_t fallback, uint32_t max);

/* The index of the row named `name`, in a table whose rows begin with a `const char *`. An unknown
 * name is a mistake that lists the known ones, and gives 0. */
size_t st_fields_choose(st_fields *fields, const char *what, st_str name, const void *rows,
                        size_t count, size_t row_bytes);

#define ST_FIELDS_CHOOSE(fields, what, name, table)                                                \
    st_fields_choose(fields, what, name, (const void *)(table), ST_COUNT(table), sizeof((table)[0]))
