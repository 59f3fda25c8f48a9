/* Byte-pair encoding: one word's characters to token ids. */
#pragma once

#include "models/tokenizer/tokenizer.h"
#include "models/tokenizer/vocabulary.h"

typedef struct st_bpe st_bpe;

/* One thread's working memory; zero-initialise it. */
typedef struct {
    ST_VECTOR(struct st_bpe_symbol) symbols;
    ST_VECTOR(uint64_t) heap;
} st_bpe_scratch;

/* Reads tokenizer.json's "model". The result is only fit to be freed if `model` has failed. */
st_bpe *st_bpe_read(st_fields *model);
void st_bpe_free(st_bpe *bpe);
const st_vocabulary *st_bpe_vocabulary(const st_bpe *bpe);

/* Appends the ids of a word of under 2 GiB, in O(n log n) time. */
void st_bpe_encode(const st_bpe *bpe, st_str word, st_bpe_scratch *scratch, st_tokens *tokens);
void st_bpe_scratch_free(st_bpe_scratch *scratch);
