/* What the readers of each format share. */
#pragma once

#include "stctl/workload/trace.h"

typedef enum {
    ST_TRACE_TIME,
    ST_TRACE_PROMPT_TOKENS,
    ST_TRACE_OUTPUT_TOKENS,
    ST_TRACE_HASH_IDS,
    ST_TRACE_PROMPT,
    ST_TRACE_CONVERSATION,
    ST_TRACE_OTHER,
} st_trace_field;

/* What a column or key holds, whatever the case, spaces and punctuation of its name. */
st_trace_field st_trace_field_of(st_str name);

st_str st_trace_trim(st_str text);
bool st_trace_is_comment(st_str line);
bool st_trace_read_count(st_str name, st_str text, uint32_t *count, st_error *error);

/* Reads a date and time, or a number of `unit_s`, for the next entry. If the first cannot be read
 * the trace is only untimed, since most runs make their own arrivals. */
bool st_trace_read_time(st_trace *trace, st_str text, double unit_s, const char *place,
                        double *time_s, st_error *error);

/* Takes the entry over. */
void st_trace_add(st_trace *trace, st_trace_entry entry);
void st_trace_entry_free(st_trace_entry *entry);

bool st_trace_parse_csv(st_trace *trace, st_str text, st_error *error);
/* `content` is the part of the text after any comments. */
bool st_trace_parse_json(st_trace *trace, st_str text, st_str content, st_error *error);
