/* Printing text that came from a server or a model. */
#pragma once

#include <stdio.h>

#include "base/json.h"

/* Writes `text`. To a terminal, the control characters that it would obey go as visible escapes. */
void st_output_text(FILE *stream, st_str text);

/* An st_reply_fn that prints the reply as it came, for --json. */
bool st_output_json(void *context, const st_json *object, st_str text, st_error *error);

/* Flushes stdout, and fails if anything written to it was lost. */
bool st_output_flush(st_error *error);
