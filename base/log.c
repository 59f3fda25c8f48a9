#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

#include "base/text.h"

static char log_source[32] = "front";

void st_log_set_source(const char *source) {
    snprintf(log_source, sizeof log_source, "%s", source);
}

void st_log(st_log_level level, const char *format, ...) {
    static const char *const LEVELS[] = {"info", "warning", "error"};
    char message[2048], stamp[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(stamp, sizeof stamp, "%FT%T", gmtime_r(&now.tv_sec, &utc));

    st_buf line = {0};
    st_buf_printf(&line, "%s.%03ldZ %s %s: ", stamp, now.tv_nsec / 1000000, LEVELS[level],
                  log_source);
    for (const char *c = message; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == 0x7F)
            st_buf_printf(&line, "\\x%02x", (unsigned)*c);
        else
            st_buf_append(&line, c, 1);
    }
    st_buf_puts(&line, "\n");
    fwrite(line.data, 1, line.length, stderr);
    st_buf_free(&line);
}
