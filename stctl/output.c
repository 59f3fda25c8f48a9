#include "stctl/output.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/utf8.h"

static bool is_control(uint32_t point) {
    return (point < ' ' && point != '\n' && point != '\t') || (point >= 0x7F && point <= 0x9F);
}

void st_output_text(FILE *stream, st_str text) {
    bool terminal = isatty(fileno(stream));
    while (text.length) {
        st_utf8_char next = st_utf8_next(text);
        if (terminal && is_control(next.code_point))
            fprintf(stream, "\\x%02x", next.code_point);
        else
            fwrite(text.data, 1, next.length, stream);
        text = (st_str){text.data + next.length, text.length - next.length};
    }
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
