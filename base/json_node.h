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
