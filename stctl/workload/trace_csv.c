/* Azure's format, as spreadsheets save it. The header row gives the separator and the columns. */
#include <stdlib.h>
#include <string.h>

#include "stctl/workload/trace_format.h"

enum { MOST_ROWS_ABOVE_HEADER = 50, ABSENT = -1 };

typedef struct {
    const char *at, *end;
    char separator;
    size_t line, next_line;
    bool unclosed;            /* a quote ran to the end of the file */
    ST_VECTOR(st_str) fields; /* of the last row, less empty ones at its end */
} reader;

typedef struct {
    int columns[ST_TRACE_OUTPUT_TOKENS + 1];
    st_str names[ST_TRACE_OUTPUT_TOKENS + 1];
    size_t width;
} header;

static st_str next_field(reader *r) {
    const char *start = r->at;
    bool quoted = false, may_quote = true;
    for (; r->at < r->end; r->at++) {
        char c = *r->at;
        if (!quoted && (c == r->separator || c == '\n' || c == '\r'))
            break;
        if (c == '"' && may_quote)
            quoted = !quoted;
        else if (!quoted && c != ' ')
            may_quote = false;
        r->next_line += c == '\n';
    }
    r->unclosed |= quoted;
    st_str field = st_trace_trim((st_str){start, (size_t)(r->at - start)});
    if (field.length >= 2 && field.data[0] == '"' && field.data[field.length - 1] == '"')
        return st_trace_trim((st_str){field.data + 1, field.length - 2});
    return field;
}

static bool next_row(reader *r) {
    if (r->at == r->end)
        return false;
    r->line = r->next_line++;
    r->fields.count = 0;
    char stop = r->separator;
    while (stop == r->separator) {
        st_str field = next_field(r);
        ST_PUSH(&r->fields, field);
        stop = r->at < r->end ? *r->at++ : '\n';
    }
    r->at += stop == '\r' && r->at < r->end && *r->at == '\n';
    while (r->fields.count > 0 && r->fields.items[r->fields.count - 1].length == 0)
        r->fields.count--;
    return true;
}

static bool read_header(const reader *r, header *found) {
    *found = (header){.columns = {ABSENT, ABSENT, ABSENT}, .width = r->fields.count};
    for (size_t i = 0; i < r->fields.count; i++) {
        st_trace_field field = st_trace_field_of(r->fields.items[i]);
        if (field <= ST_TRACE_OUTPUT_TOKENS && found->columns[field] == ABSENT) {
            found->columns[field] = (int)i;
            found->names[field] = r->fields.items[i];
        }
    }
    return found->columns[ST_TRACE_PROMPT_TOKENS] != ABSENT &&
           found->columns[ST_TRACE_OUTPUT_TOKENS] != ABSENT;
}

static bool find_header(reader *r, st_str text, header *found) {
    for (const char *separator = ",;\t|"; *separator; separator++) {
        *r = (reader){text.data, text.data + text.length, *separator, .next_line = 1,
                      .fields = r->fields};
        while (r->line < MOST_ROWS_ABOVE_HEADER && next_row(r))
            if (read_header(r, found))
                return true;
    }
    return false;
}

static st_str cell(const reader *r, int column) {
    return (size_t)column < r->fields.count ? r->fields.items[column] : ST_STR("");
}

static bool read_count(const reader *r, const header *h, st_trace_field field, uint32_t *count,
                       st_error *error) {
    return st_trace_read_count(h->names[field], cell(r, h->columns[field]), count, error);
}

static bool read_row(st_trace *trace, const reader *r, header *h, const char *place,
                     st_error *error) {
    header repeated;
    if (r->unclosed)
        return st_fail(error, "a quote is never closed");
    if (r->fields.count == 0 || st_trace_is_comment(r->fields.items[0]))
        return true;
    if (read_header(r, &repeated)) { /* files were joined */
        *h = repeated;
        return true;
    }
    if (r->fields.count > h->width)
        return st_fail(error, "it has %zu fields, but the header has %zu; look for a stray \"%c\"",
                       r->fields.count, h->width, r->separator);
    st_trace_entry entry = {0};
    int time = h->columns[ST_TRACE_TIME];
    if (!read_count(r, h, ST_TRACE_PROMPT_TOKENS, &entry.prompt_tokens, error) ||
        !read_count(r, h, ST_TRACE_OUTPUT_TOKENS, &entry.output_tokens, error) ||
        (time != ABSENT &&
         !st_trace_read_time(trace, cell(r, time), 1, place, &entry.time_s, error)))
        return false;
    st_trace_add(trace, entry);
    return true;
}

bool st_trace_parse_csv(st_trace *trace, st_str text, st_error *error) {
    reader r = {0};
    header h;
    bool ok = find_header(&r, text, &h) ||
              st_fail(error, "line 1: it is not JSON, and no CSV header below it names the columns "
                             "ContextTokens and GeneratedTokens");
    while (ok && next_row(&r)) {
        char place[32];
        snprintf(place, sizeof place, "line %zu", r.line);
        ok = read_row(trace, &r, &h, place, error);
        if (!ok)
            st_error_prefix(error, "%s", place);
    }
    free(r.fields.items);
    return ok;
}
