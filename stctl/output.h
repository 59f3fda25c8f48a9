/* Printing text that came from a server, a model or a file. */
#pragma once

#include <stdio.h>

#include "base/json.h"

/* Appends `text` with the control characters that a terminal would obey as visible escapes, and
 * U+FFFD for what is not UTF-8. Newlines and tabs stay. JSON with no CR in it keeps its meaning. */
void st_output_escape(st_buf *out, st_str text);

/* Writes `text`, escaped: a pipe may end in a terminal too. */
void st_output_text(FILE *stream, st_str text);

/* Writes what a model said: escaped to a terminal, and unchanged to a pipe or a file. */
void st_output_completion(FILE *stream, st_str text);

/* Whether `stream` is a terminal that obeys control sequences. */
bool st_output_is_screen(FILE *stream);

typedef enum {
    ST_STYLE_PLAIN,
    ST_STYLE_BOLD,
    ST_STYLE_DIM,
    ST_STYLE_GOOD,
    ST_STYLE_WARNING,
    ST_STYLE_BAD,
    ST_STYLE_PREFILL,
    ST_STYLE_DECODE,
} st_style;

/* The control sequence that starts a style; "" unless `stream` is a screen and NO_COLOR is unset.
 */
const char *st_output_style(FILE *stream, st_style style);

/* An st_reply_fn that prints the reply as it came, for --json. */
bool st_output_json(void *context, const st_json *object, st_str text, st_error *error);

/* Flushes stdout, and fails if anything written to it was lost. */
bool st_output_flush(st_error *error);
