/* One line of a batch's output. This is a stored format, which docs/stctl.md describes: every later
 * release must resume what this one wrote. */
#pragma once

#include "base/json.h"
#include "stctl/batch/input.h"

/* How every record that this release writes begins, by which half of one is known. */
#define ST_BATCH_RECORD_START "{\"stserve_batch\":1,"

/* What came of one entry. */
typedef struct {
    st_batch_entry entry;
    st_buf record;  /* with its newline */
    st_buf failure; /* the error's message; empty if it was answered */
    int64_t prompt_tokens, completion_tokens;
} st_batch_result;

/* Each fills in a result that has its entry: from a reply of /generate, which may be an error's, or
 * with an error of our own. */
void st_batch_result_from_reply(st_batch_result *result, st_str model, const st_json *reply);
void st_batch_result_fail(st_batch_result *result, st_str model, const char *type, const char *code,
                          const char *message);
void st_batch_result_free(st_batch_result *result);

/* The format's version, or 0 if this is no record. */
int64_t st_batch_record_version(const st_json *record);
/* Whether it stands for an entry at this place, and for one with this text. */
bool st_batch_record_is_at(const st_json *record, const st_batch_entry *entry);
bool st_batch_record_has_text(const st_json *record, const st_batch_entry *entry);
