/* The log: one line a message on stderr, written whole, from any thread or process. */
#pragma once

#include "base/error.h"

typedef enum { ST_LOG_INFO, ST_LOG_WARNING, ST_LOG_ERROR } st_log_level;

/* Names this process in its lines ("front", "w0"). Call it before starting threads. */
void st_log_set_source(const char *source);

/* Control characters are escaped, so no text can forge a line. */
ST_PRINTF(2) void st_log(st_log_level level, const char *format, ...);
