/* The one error convention: a function that can fail returns false (or NULL) and fills an st_error
 * with a sentence that names the thing, the cause and the way out. A broken invariant aborts. */
#pragma once

#include <stdbool.h>

#define ST_PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))

typedef struct {
    char message[1024];
} st_error;

ST_PRINTF(2) void st_error_set(st_error *error, const char *format, ...);

/* Puts "<context>: " in front of the message. */
ST_PRINTF(2) void st_error_prefix(st_error *error, const char *format, ...);

/* Sets the message and is false, for `return st_fail(error, ...)`. */
#define st_fail(error, ...) (st_error_set(error, __VA_ARGS__), false)

__attribute__((noreturn)) void st_abort(const char *file, int line, const char *condition);

/* Checked in every build. */
#define ST_ASSERT(condition) ((condition) ? (void)0 : st_abort(__FILE__, __LINE__, #condition))
