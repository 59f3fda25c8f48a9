/* A schema's `pattern`, as a deterministic automaton over code points that starts in state 0. As in
 * JSON Schema, it may match anywhere in a string unless it is anchored. */
#pragma once

#include "base/text.h"

enum { ST_LAST_CODE_POINT = 0x10FFFF };

typedef struct {
    uint32_t low, high; /* both included */
} st_code_range;

typedef struct st_regex st_regex;

/* No question below may have a greater `least`. It takes what it does from `budget`, and fails if
 * that runs out. */
st_regex *st_regex_compile(st_str pattern, uint32_t least, int64_t *budget, st_error *error);
void st_regex_free(st_regex *regex);

uint16_t st_regex_take(const st_regex *regex, uint16_t state, uint32_t code_point);

/* Whether a string can end after from `least` to `most` more characters. */
bool st_regex_can_end(const st_regex *regex, uint16_t state, uint32_t least, uint32_t most);
/* The same, after some character in the range. */
bool st_regex_can_take(const st_regex *regex, uint16_t state, st_code_range range, uint32_t least,
                       uint32_t most);
/* Whether it has matched, whatever follows. */
bool st_regex_takes_anything(const st_regex *regex, uint16_t state);

/* A pattern for a schema's `format`, or NULL if there is none. */
const char *st_regex_for_format(st_str format);
