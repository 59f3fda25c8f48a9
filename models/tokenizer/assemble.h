/* For a model with no tokenizer.json: the one that transformers would assemble from vocab.json,
 * merges.txt and the settings beside them. */
#pragma once

#include "base/json.h"

st_json *st_tokenizer_assemble(const char *folder, st_error *error);
