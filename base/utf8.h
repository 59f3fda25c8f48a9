/* UTF-8, strictly: no overlong forms, no surrogates, nothing past U+10FFFF. */
#pragma once

#include "base/text.h"

typedef enum {
    ST_UTF8_VALID,
    ST_UTF8_INVALID,   /* `length` bytes stand for one U+FFFD */
    ST_UTF8_TRUNCATED, /* the text ends inside a character that may yet be valid */
} st_utf8_status;

typedef struct {
    st_utf8_status status;
    uint32_t code_point; /* U+FFFD unless valid */
    uint32_t length;     /* at least 1 */
} st_utf8_char;

/* The first character of a text that is not empty. */
st_utf8_char st_utf8_next(st_str text);

/* The length of the longest valid prefix. */
size_t st_utf8_valid_length(st_str text);

void st_utf8_append(st_buf *buf, uint32_t code_point);
