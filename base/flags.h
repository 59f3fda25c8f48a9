/* Command lines: `--name VALUE`, `--name=VALUE`, `--switch`, plain words, and `--` before words
 * that begin with a dash. A flag is never abbreviated, so adding one breaks no script. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

typedef struct {
    const char *name;       /* "--port" */
    const char *value_name; /* "N"; NULL for a switch */
} st_flag;

typedef struct {
    size_t id;         /* the flag's place in its table */
    const char *value; /* "" for a switch */
} st_argument;

/* Both in the order given. The text belongs to `argv`. */
typedef struct {
    ST_VECTOR(st_argument) flags;
    ST_VECTOR(const char *) words;
} st_arguments;

/* Appends to zero-initialised `arguments`. `argv` leaves out the program's name. "-h" is "--help".
 */
bool st_arguments_parse(st_arguments *arguments, const st_flag *flags, size_t flag_count, int argc,
                        char *const *argv, st_error *error);
void st_arguments_free(st_arguments *arguments);

/* The value that a flag was last given, or NULL if it never was. */
const char *st_arguments_last(const st_arguments *arguments, size_t id);

/* Reads the value of the flag called `name` as a whole number from `min` to `max`. */
bool st_flag_integer(const char *name, const char *value, int64_t min, int64_t max, int64_t *out,
                     st_error *error);
