#include "models/fields.h"

#include <stdarg.h>
#include <stdio.h>

void st_fields_fail(st_fields *fields, const char *format, ...) {
    if (fields->failed)
        return;
    fields->failed = true;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fields->error->message, sizeof fields->error->message, format, arguments);
    va_end(arguments);
}

const st_json *st_fields_get(st_fields *fields, const char *key, st_json_type type) {
    const st_json *value = st_json_get(fields->object, key);
    if (!value || st_json_type_of(value) == type)
        return value;
    st_fields_fail(fields, "%s is %s, but must be %s", key,
                   st_json_type_name(st_json_type_of(value)), st_json_type_name(type));
    return NULL;
}

const st_json *st_fields_require(st_fields *fields, const char *key, st_json_type type) {
    const st_json *value = st_fields_get(fields, key, type);
    if (!value)
        st_fields_fail(fields, "%s is missing, and must be %s", key, st_json_type_name(type));
    return value;
}

static const st_json *member(st_fields *fields, const char *key, st_json_type type, bool required) {
    return required ? st_fields_require(fields, key, type) : st_fields_get(fields, key, type);
}

bool st_fields_is_null(const st_fields *fields, const char *key) {
    ST_JSON_FOREACH (stated, fields->object)
        if (st_str_is(st_json_key(stated), key))
            return !st_json_get(fields->object, key);
    return false;
}

bool st_fields_flag(st_fields *fields, const char *key, bool fallback) {
    st_json_bool(st_fields_get(fields, key, ST_JSON_BOOL), &fallback);
    return fallback;
}

st_str st_fields_string(st_fields *fields, const char *key, const char *fallback) {
    st_str text = st_str_from(fallback ? fallback : "");
    st_json_string(member(fields, key, ST_JSON_STRING, !fallback), &text);
    return text;
}

double st_fields_positive(st_fields *fields, const char *key, double fallback) {
    double value = fallback;
    st_json_number(member(fields, key, ST_JSON_NUMBER, fallback == 0), &value);
    if (value > 0)
        return value;
    st_fields_fail(fields, "%s is %g, but must be above 0", key, value);
    return 1;
}

uint32_t st_fields_count(st_fields *fields, const char *key, uint32_t fallback, uint32_t max) {
    const st_json *value = member(fields, key, ST_JSON_NUMBER, fallback == 0);
    int64_t count = fallback;
    if ((!value || st_json_integer(value, &count)) && count >= 1 && count <= max)
        return (uint32_t)count;
    double stated = fallback;
    st_json_number(value, &stated);
    st_fields_fail(fields, "%s is %.15g, but must be a whole number from 1 to %u", key, stated,
                   max);
    return 1;
}

static const char *row_name(const void *rows, size_t index, size_t row_bytes) {
    return *(const char *const *)((const char *)rows + index * row_bytes);
}

size_t st_fields_choose(st_fields *fields, const char *what, st_str name, const void *rows,
                        size_t count, size_t row_bytes) {
    for (size_t i = 0; i < count; i++)
        if (st_str_is(name, row_name(rows, i, row_bytes)))
            return i;
    st_buf known = {0};
    for (size_t i = 0; i < count; i++)
        st_buf_printf(&known, "%s%s", i ? ", " : "", row_name(rows, i, row_bytes));
    st_fields_fail(fields, "%s \"%.*s\" is not supported; supported: %s", what, ST_STR_ARGS(name),
                   known.data);
    st_buf_free(&known);
    return 0;
}
