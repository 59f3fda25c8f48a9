/* How a value sits in a cJSON node, shared by the parser and the readers.
 *
 * cJSON's own fields cannot hold a NUL or a 64-bit integer, so lengths and digits ride along:
 *   a string   `valuestring` is its bytes and `valuedouble` their count
 *   a number   `valuedouble` is its value and `valuestring` its source text
 *   a member   `string` is its key and `valueint` the key's length
 * All text lies in one block, which the root owns through its otherwise unused `string`. */
#pragma once

#include <cjson/cJSON.h>

#include "base/json.h"

/* The value of a number's source text if it is only digits, and few enough that a double holds it
 * exactly; otherwise -1. Prompts of token ids are thousands of these, and strtod is slow. */
static inline int64_t st_json_plain_digits(const char *source) {
    enum { EXACT_DIGITS = 15 };
    int64_t value = 0;
    for (int i = 0; source[i]; i++) {
        if (i == EXACT_DIGITS || source[i] < '0' || source[i] > '9')
            return -1;
        value = value * 10 + (source[i] - '0');
    }
    return value;
}
