/* For a model with no tokenizer.json: the one that transformers would assemble from vocab.json,
 * merges.txt and the settings beside them. */
#pragma once

#include "base/text.h"

/* Fills `json`, which the caller frees whatever the outcome. */
bool st_tokenizer_assemble(st_buf *json, const char *folder, st_error *error);
