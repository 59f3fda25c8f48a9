#include "base/utf8.h"

enum { REPLACEMENT = 0xFFFD };

st_utf8_char st_utf8_next(st_str text) {
    const unsigned char *bytes = (const unsigned char *)text.data;
    unsigned lead = bytes[0];
    if (lead < 0x80)
        return (st_utf8_char){ST_UTF8_VALID, lead, 1};
    if (lead < 0xC2 || lead > 0xF4)
        return (st_utf8_char){ST_UTF8_INVALID, REPLACEMENT, 1};
    uint32_t length = 2 + (lead >= 0xE0) + (lead >= 0xF0), code_point = lead & (0x7FU >> length);
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    unsigned low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (uint32_t i = 1; i < length; i++, low = 0x80, high = 0xBF) {
        if (i == text.length)
            return (st_utf8_char){ST_UTF8_TRUNCATED, REPLACEMENT, i};
        if (bytes[i] < low || bytes[i] > high)
            return (st_utf8_char){ST_UTF8_INVALID, REPLACEMENT, i};
        code_point = code_point << 6 | (bytes[i] & 0x3FU);
    }
    return (st_utf8_char){ST_UTF8_VALID, code_point, length};
}

size_t st_utf8_valid_length(st_str text) {
    size_t valid = 0;
    while (valid < text.length) {
        st_utf8_char next = st_utf8_next((st_str){text.data + valid, text.length - valid});
        if (next.status != ST_UTF8_VALID)
            break;
        valid += next.length;
    }
    return valid;
}

void st_utf8_append(st_buf *buf, uint32_t code_point) {
    static const unsigned char LEADS[] = {0x00, 0xC0, 0xE0, 0xF0};
    unsigned char bytes[4];
    size_t tail = (size_t)(code_point >= 0x80) + (code_point >= 0x800) + (code_point >= 0x10000);
    for (size_t i = tail; i > 0; i--, code_point >>= 6)
        bytes[i] = 0x80 | (code_point & 0x3F);
    bytes[0] = (unsigned char)(LEADS[tail] | code_point);
    st_buf_append(buf, bytes, tail + 1);
}
