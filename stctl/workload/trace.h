/* A file of requests: Azure's CSV, Mooncake's JSONL or ShareGPT's JSON, told apart by content. */
#pragma once

#include "base/memory.h"
#include "base/text.h"

enum { ST_TRACE_HASH_TOKENS = 512, ST_TRACE_MAX_TOKENS = 1 << 24 };

typedef struct {
    double time_s;
    uint32_t prompt_tokens, output_tokens; /* 0 while only the text is known */
    /* Equal ids stand for equal runs of ST_TRACE_HASH_TOKENS tokens. */
    int64_t *hash_ids;
    uint32_t hash_count;
    int32_t *tokens; /* the prompt itself, if the file gives it as ids */
    st_buf text;     /* or as text */
    st_buf answer;   /* of a conversation; only its length is used */
} st_trace_entry;

typedef struct {
    ST_VECTOR(st_trace_entry) entries;
    bool in_order;    /* its requests build on one another, so they are not drawn at random */
    bool has_text;    /* some lengths need a tokenizer */
    bool has_times;   /* the file has a field for them */
    st_error untimed; /* why they cannot be used, if the message is not empty */
    size_t empty;     /* requests left out, since they have no prompt or no output */
} st_trace;

/* Whatever the outcome, release the zero-initialised trace with st_trace_free. */
bool st_trace_read(st_trace *trace, const char *path, st_error *error);
bool st_trace_parse(st_trace *trace, st_str text, st_error *error);
void st_trace_free(st_trace *trace);
