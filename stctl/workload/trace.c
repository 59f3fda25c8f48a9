#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "stctl/workload/trace_format.h"

static const size_t MAX_FILE_BYTES = (size_t)4 << 30;
enum { SHOWN_BYTES = 60, LONGEST_VALUE = 64 };

st_trace_field st_trace_field_of(st_str name) {
    static const struct {
        const char *name;
        st_trace_field field;
    } NAMES[] = {
        {"timestamp", ST_TRACE_TIME},
        {"contexttokens", ST_TRACE_PROMPT_TOKENS},
        {"inputlength", ST_TRACE_PROMPT_TOKENS},
        {"inputtokens", ST_TRACE_PROMPT_TOKENS},
        {"prompttokens", ST_TRACE_PROMPT_TOKENS},
        {"generatedtokens", ST_TRACE_OUTPUT_TOKENS},
        {"outputlength", ST_TRACE_OUTPUT_TOKENS},
        {"outputtokens", ST_TRACE_OUTPUT_TOKENS},
        {"maxtokens", ST_TRACE_OUTPUT_TOKENS},
        {"hashids", ST_TRACE_HASH_IDS},
        {"prompt", ST_TRACE_PROMPT},
        {"conversations", ST_TRACE_CONVERSATION},
        {"messages", ST_TRACE_CONVERSATION},
    };
    char plain[LONGEST_VALUE] = {0};
    for (size_t i = 0, length = 0; i < name.length && length + 1 < sizeof plain; i++)
        if (isalnum((unsigned char)name.data[i]))
            plain[length++] = (char)tolower((unsigned char)name.data[i]);
    for (size_t i = 0; i < ST_COUNT(NAMES); i++)
        if (strcmp(plain, NAMES[i].name) == 0)
            return NAMES[i].field;
    return ST_TRACE_OTHER;
}

static st_str after(st_str text, size_t count) {
    return (st_str){text.data + count, text.length - count};
}

/* The length of the white space, no-break space or byte-order mark that starts the text. */
static size_t blank_length(st_str text) {
    if (text.length >= 3 && memcmp(text.data, "\xEF\xBB\xBF", 3) == 0)
        return 3;
    if (text.length >= 2 && memcmp(text.data, "\xC2\xA0", 2) == 0)
        return 2;
    return text.length > 0 && isspace((unsigned char)text.data[0]);
}

st_str st_trace_trim(st_str text) {
    for (size_t length; (length = blank_length(text));)
        text = after(text, length);
    for (size_t length = 1; length <= 2 && length <= text.length; length++)
        if (blank_length(after(text, text.length - length)) == length) {
            text.length -= length;
            length = 0;
        }
    return text;
}

bool st_trace_is_comment(st_str line) {
    return (line.length > 0 && line.data[0] == '#') ||
           (line.length > 1 && memcmp(line.data, "//", 2) == 0);
}

static st_str shown(st_str text) {
    return (st_str){text.data, ST_MIN(text.length, SHOWN_BYTES)};
}

/* "374.0" and "374,00" are 374, but "1.000" may be a thousand. */
bool st_trace_read_count(st_str name, st_str text, uint32_t *count, st_error *error) {
    text = st_trace_trim(text);
    uint64_t value = 0;
    size_t digits = 0;
    while (digits < text.length && isdigit((unsigned char)text.data[digits]) &&
           value <= ST_TRACE_MAX_TOKENS)
        value = value * 10 + (uint64_t)(text.data[digits++] - '0');
    st_str rest = after(text, digits);
    bool whole =
        rest.length == 0 || ((rest.data[0] == '.' || rest.data[0] == ',') &&
                             (st_str_is(after(rest, 1), "0") || st_str_is(after(rest, 1), "00")));
    *count = (uint32_t)value;
    return (digits > 0 && whole && value <= ST_TRACE_MAX_TOKENS) ||
           st_fail(error,
                   "%.*s is \"%.*s\"; use a whole number of tokens up to %d, with no separators",
                   ST_STR_ARGS(shown(name)), ST_STR_ARGS(shown(text)), ST_TRACE_MAX_TOKENS);
}

static bool parse_date(char *text, double *time_s) {
    static const char *const FORMS[] = {"%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S",
                                        "%Y/%m/%d %H:%M:%S"};
    struct tm parts = {0};
    char *rest = NULL;
    for (size_t i = 0; !rest && strspn(text, "0123456789") == 4 && i < ST_COUNT(FORMS); i++)
        rest = strptime(text, FORMS[i], &parts);
    if (!rest)
        return false;
    double fraction_s = *rest == '.' ? strtod(rest, &rest) : 0;
    if (*rest && strcmp(rest, " UTC") != 0)
        rest = strptime(rest, " %z", &parts);
    else
        rest += strlen(rest);
    double zone_s = (double)parts.tm_gmtoff;
    *time_s = (double)timegm(&parts) + fraction_s - zone_s;
    return rest && !*rest;
}

static bool parse_time(st_str text, double unit_s, double *time_s) {
    char copy[LONGEST_VALUE] = {0}, *end = NULL;
    if (text.length == 0 || text.length >= sizeof copy)
        return false;
    memcpy(copy, text.data, text.length);
    *time_s = strtod(copy, &end) * unit_s;
    if (end > copy && !*end)
        return isfinite(*time_s);
    char *comma = strchr(copy, ',');
    if (comma)
        *comma = '.';
    return parse_date(copy, time_s);
}

bool st_trace_read_time(st_trace *trace, st_str text, double unit_s, const char *place,
                        double *time_s, st_error *error) {
    text = st_trace_trim(text);
    bool first = !trace->has_times && trace->entries.count == 0, has_digit = false;
    trace->has_times = true;
    if (parse_time(text, unit_s, time_s))
        return true;
    for (size_t i = 0; i < text.length; i++)
        has_digit |= isdigit((unsigned char)text.data[i]) != 0;
    st_error_set(error, "the timestamp is \"%.*s\"; use one such as 2023-11-16 18:15:46.68, or %s",
                 ST_STR_ARGS(shown(text)), unit_s < 1 ? "milliseconds" : "seconds");
    if (first && has_digit)
        st_error_set(&trace->untimed, "%s: %s", place, error->message);
    *time_s = 0;
    return has_digit && trace->untimed.message[0];
}

void st_trace_entry_free(st_trace_entry *entry) {
    free(entry->hash_ids);
    free(entry->tokens);
    st_buf_free(&entry->text);
    st_buf_free(&entry->answer);
}

void st_trace_add(st_trace *trace, st_trace_entry entry) {
    if ((entry.prompt_tokens == 0 && entry.text.length == 0) ||
        (entry.output_tokens == 0 && entry.answer.length == 0)) {
        trace->empty++;
        st_trace_entry_free(&entry);
        return;
    }
    trace->has_text |= entry.text.length > 0;
    trace->in_order |= entry.hash_ids || entry.tokens || (entry.text.data && !entry.answer.data);
    ST_PUSH(&trace->entries, entry);
}

bool st_trace_parse(st_trace *trace, st_str text, st_error *error) {
    if (text.length > 0 && memchr(text.data, '\0', text.length))
        return st_fail(error, "line 1: it is UTF-16, compressed or a workbook; save it as CSV or "
                              "JSON in UTF-8");
    st_str content = st_trace_trim(text);
    if (content.length == 0)
        return st_fail(error, "it is empty");
    for (const char *end;
         st_trace_is_comment(content) && (end = memchr(content.data, '\n', content.length));)
        content = st_trace_trim(after(content, (size_t)(end - content.data)));
    bool json = content.length > 0 && (content.data[0] == '{' || content.data[0] == '[');
    if (!(json ? st_trace_parse_json(trace, text, content, error)
               : st_trace_parse_csv(trace, text, error)))
        return false;
    return trace->entries.count > 0 ||
           st_fail(error, "it holds no request with both a prompt and an output");
}

bool st_trace_read(st_trace *trace, const char *path, st_error *error) {
    st_buf text = {0};
    bool read = st_buf_read_file(&text, path, MAX_FILE_BYTES, error);
    bool parsed = read && st_trace_parse(trace, st_buf_str(&text), error);
    if (read && !parsed)
        st_error_prefix(error, "%s", path);
    st_buf_free(&text);
    return parsed;
}

void st_trace_free(st_trace *trace) {
    for (size_t i = 0; i < trace->entries.count; i++)
        st_trace_entry_free(&trace->entries.items[i]);
    free(trace->entries.items);
}
