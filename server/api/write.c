#include "server/api/write.h"

/* At least `width` digits. printf would take most of the front's time for each token. */
static void write_digits(st_buf *out, uint64_t value, int width) {
    char digits[20], *at = digits + sizeof digits;
    for (; value > 0 || width > 0; value /= 10, width--)
        *--at = (char)('0' + value % 10);
    st_buf_append(out, at, (size_t)(digits + sizeof digits - at));
}

void st_write_count(st_buf *out, const char *before, uint64_t value) {
    st_buf_puts(out, before);
    write_digits(out, value, 1);
}

void st_write_seconds(st_buf *out, const char *before, double seconds) {
    uint64_t microseconds = (uint64_t)(seconds * 1e6);
    st_write_count(out, before, microseconds / 1000000);
    st_buf_puts(out, ".");
    write_digits(out, microseconds % 1000000, 6);
}

void st_write_float(st_buf *out, const char *before, float value) {
    st_buf_puts(out, before);
    st_json_write_float(out, value);
}

void st_write_text(st_buf *out, const char *before, st_str text) {
    st_buf_puts(out, before);
    st_json_write_string(out, text);
}

void st_write_tokens(st_buf *out, const char *before, const st_tokens *tokens) {
    st_buf_puts(out, before);
    st_buf_puts(out, "[");
    for (size_t i = 0; i < tokens->count; i++)
        st_write_count(out, i ? "," : "", (uint64_t)tokens->items[i]);
    st_buf_puts(out, "]");
}

void st_write_output_tokens(st_buf *out, const char *before, const st_choice *choice, size_t first,
                            size_t end) {
    st_buf_puts(out, before);
    st_buf_puts(out, "[");
    for (size_t i = first; i < end; i++)
        st_write_count(out, i > first ? "," : "", (uint64_t)choice->tokens.items[i].token);
    st_buf_puts(out, "]");
}
