#include "stctl/output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/utf8.h"

static bool is_control(uint32_t point) {
    return (point < ' ' && point != '\n' && point != '\t') || (point >= 0x7F && point <= 0x9F);
}

void st_output_escape(st_buf *out, st_str text) {
    while (text.length) {
        st_utf8_char next = st_utf8_next(text);
        if (is_control(next.code_point))
            st_buf_printf(out, next.code_point < ' ' ? "\\x%02x" : "\\u%04x", next.code_point);
        else
            st_utf8_append(out, next.code_point);
        text = (st_str){text.data + next.length, text.length - next.length};
    }
}

void st_output_text(FILE *stream, st_str text) {
    st_buf escaped = {0};
    st_output_escape(&escaped, text);
    fwrite(st_buf_str(&escaped).data, 1, escaped.length, stream);
    st_buf_free(&escaped);
}

void st_output_completion(FILE *stream, st_str text) {
    if (isatty(fileno(stream)))
        st_output_text(stream, text);
    else if (text.length)
        fwrite(text.data, 1, text.length, stream);
}

bool st_output_is_screen(FILE *stream) {
    const char *kind = getenv("TERM");
    return isatty(fileno(stream)) && !(kind && strcmp(kind, "dumb") == 0);
}

const char *st_output_style(FILE *stream, st_style style) {
    static const char *const CODES[] = {
        [ST_STYLE_PLAIN] = "\033[0m",      [ST_STYLE_BOLD] = "\033[0;1m",
        [ST_STYLE_DIM] = "\033[0;2m",      [ST_STYLE_GOOD] = "\033[0;32m",
        [ST_STYLE_WARNING] = "\033[0;33m", [ST_STYLE_BAD] = "\033[0;31m",
        [ST_STYLE_PREFILL] = "\033[0;35m", [ST_STYLE_DECODE] = "\033[0;36m",
    };
    const char *refused = getenv("NO_COLOR");
    return (refused && *refused) || !st_output_is_screen(stream) ? "" : CODES[style];
}

bool st_output_json(void *context, const st_json *object, st_str text, st_error *error) {
    (void)context;
    (void)object;
    st_output_text(stdout, text);
    putchar('\n');
    return st_output_flush(error);
}

bool st_output_flush(st_error *error) {
    if (fflush(stdout) == 0 && !ferror(stdout))
        return true;
    return st_fail(error, "cannot write the output: %s", strerror(errno));
}
