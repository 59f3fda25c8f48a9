#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void st_error_set(st_error *error, const char *format, ...) {
    st_error formatted; /* an argument may be the old message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(formatted.message, sizeof formatted.message, format, arguments);
    va_end(arguments);
    *error = formatted;
}

void st_error_prefix(st_error *error, const char *format, ...) {
    st_error context;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context.message, sizeof context.message, format, arguments);
    va_end(arguments);
    st_error_set(error, "%s: %s", context.message, error->message);
}

void st_abort(const char *file, int line, const char *condition) {
    fprintf(stderr, "stserve: internal error at %s:%d: `%s` does not hold\n", file, line,
            condition);
    abort();
}
