/* Mooncake's and ShareGPT's formats, and requests given whole. Any of them may be one object a line
 * or one array. */
#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/json.h"
#include "stctl/workload/trace_format.h"

static const st_json_options OPTIONS = {.relaxed = true};
static const double TIME_UNIT_S = 1e-3;

static st_str scalar_text(const st_json *value) {
    st_str text = st_str_from(st_json_type_name(st_json_type_of(value)));
    if (!st_json_string(value, &text))
        st_json_number_source(value, &text);
    return text;
}

static bool read_count(const st_json *member, uint32_t *count, st_error *error) {
    return st_trace_read_count(st_json_key(member), scalar_text(member), count, error);
}

static bool read_hash_ids(const st_json *list, st_trace_entry *entry, st_error *error) {
    bool ok = st_json_type_of(list) == ST_JSON_ARRAY;
    entry->hash_ids = st_alloc(st_json_count(list), sizeof *entry->hash_ids);
    ST_JSON_FOREACH (id, list)
        ok &= st_json_integer(id, &entry->hash_ids[entry->hash_count++]);
    return ok || st_fail(error, "hash_ids must be an array of whole numbers");
}

static bool read_prompt(const st_json *prompt, st_trace_entry *entry, st_error *error) {
    st_str text;
    if (st_json_string(prompt, &text)) {
        st_buf_append_str(&entry->text, text);
        return true;
    }
    bool ok = st_json_type_of(prompt) == ST_JSON_ARRAY;
    entry->tokens = st_alloc(st_json_count(prompt), sizeof *entry->tokens);
    ST_JSON_FOREACH (token, prompt) {
        int64_t id = 0;
        ok &= st_json_integer(token, &id) && id >= 0 && id <= INT32_MAX;
        entry->tokens[entry->prompt_tokens++] = (int32_t)id;
    }
    return ok || st_fail(error, "prompt must be a string or an array of token ids");
}

static bool is_called(st_str text, const char *name) {
    text = st_trace_trim(text);
    return text.length == strlen(name) && strncasecmp(text.data, name, text.length) == 0;
}

/* The string under either of two keys, in any case. */
static bool find_string(const st_json *object, const char *key, const char *other, st_str *text) {
    if (st_json_type_of(object) != ST_JSON_OBJECT)
        return false;
    ST_JSON_FOREACH (member, object) {
        if (is_called(st_json_key(member), key) || is_called(st_json_key(member), other))
            return st_json_string(member, text);
    }
    return false;
}

/* The first thing that the person said, and the reply to it. */
static bool read_conversation(const st_json *turns, st_trace_entry *entry, st_error *error) {
    if (st_json_type_of(turns) != ST_JSON_ARRAY)
        return st_fail(error, "conversations must be an array of turns");
    ST_JSON_FOREACH (turn, turns) {
        st_str speaker, text;
        if (!find_string(turn, "from", "role", &speaker))
            return st_fail(error, "a turn must say who it is \"from\"");
        if (!find_string(turn, "value", "content", &text) || text.length == 0)
            continue;
        bool person = is_called(speaker, "human") || is_called(speaker, "user");
        if (person && entry->text.length == 0) {
            st_buf_append_str(&entry->text, text);
        } else if (!person && entry->text.length > 0 && !is_called(speaker, "system")) {
            st_buf_append_str(&entry->answer, text);
            break;
        }
    }
    return true;
}

static bool read_lengths(const st_json *const *fields, st_trace_entry *entry, st_error *error) {
    const st_json *prompt = fields[ST_TRACE_PROMPT], *length = fields[ST_TRACE_PROMPT_TOKENS];
    if (fields[ST_TRACE_CONVERSATION])
        return read_conversation(fields[ST_TRACE_CONVERSATION], entry, error);
    if (!(prompt || length) || !fields[ST_TRACE_OUTPUT_TOKENS])
        return st_fail(error, "a request is an object with input_length and output_length, with "
                              "prompt and max_tokens, or with conversations");
    if (!read_count(fields[ST_TRACE_OUTPUT_TOKENS], &entry->output_tokens, error))
        return false;
    if (prompt)
        return read_prompt(prompt, entry, error);
    return read_count(length, &entry->prompt_tokens, error) &&
           (!fields[ST_TRACE_HASH_IDS] || read_hash_ids(fields[ST_TRACE_HASH_IDS], entry, error));
}

static bool read_request(st_trace *trace, const st_json *object, const char *place,
                         st_error *error) {
    const st_json *fields[ST_TRACE_OTHER + 1] = {0};
    if (st_json_type_of(object) == ST_JSON_OBJECT)
        ST_JSON_FOREACH (member, object)
            if (st_json_type_of(member) != ST_JSON_NULL)
                fields[st_trace_field_of(st_json_key(member))] = member;
    st_trace_entry entry = {0};
    const st_json *time = fields[ST_TRACE_TIME];
    if (!read_lengths(fields, &entry, error) ||
        (time &&
         !st_trace_read_time(trace, scalar_text(time), TIME_UNIT_S, place, &entry.time_s, error))) {
        st_trace_entry_free(&entry);
        st_error_prefix(error, "%s", place);
        return false;
    }
    if (!time && !trace->untimed.message[0])
        st_error_set(&trace->untimed, "%s: it has no timestamp", place);
    st_trace_add(trace, entry);
    return true;
}

/* Follows valid JSON from one item of its outer array to the next, to learn their lines. */
typedef struct {
    const char *at, *end;
    size_t line, depth;
} cursor;

/* Returns what it has passed: a character, a string as a quote, or a comment as a space. */
static char advance(cursor *c) {
    char first = *c->at++;
    if (first == '"') {
        while (*c->at != '"')
            c->at += *c->at == '\\' ? 2 : 1;
        c->at++;
    } else if (first == '/') {
        const char *stop = *c->at++ == '*' ? "*/" : "\n";
        while (c->at + strlen(stop) <= c->end && memcmp(c->at, stop, strlen(stop)) != 0)
            c->line += *c->at++ == '\n';
        c->at += *stop == '*' ? 2 : 0;
        return ' ';
    }
    c->line += first == '\n';
    c->depth += (size_t)((first == '[' || first == '{') - (first == ']' || first == '}'));
    return first;
}

static size_t line_of_next_item(cursor *c) {
    for (bool first = c->depth == 0; c->at < c->end;)
        if (advance(c) == (first ? '[' : ',') && c->depth == 1)
            break;
    while (c->at < c->end && isspace((unsigned char)advance(c)))
        continue;
    return c->line;
}

static bool read_array(st_trace *trace, st_str text, st_error *error) {
    st_json *array = st_json_parse(text, OPTIONS, error);
    bool ok = array != NULL;
    size_t count = 0;
    cursor c = {text.data, text.data + text.length, .line = 1};
    for (const st_json *item = st_json_first(array); ok && item; item = st_json_next(item)) {
        char place[64];
        snprintf(place, sizeof place, "line %zu, item %zu", line_of_next_item(&c), ++count);
        ok = read_request(trace, item, place, error);
    }
    st_json_free(array);
    return ok;
}

static bool read_line(st_trace *trace, st_str line, size_t number, st_error *error) {
    line = st_trace_trim(line);
    if (line.length == 0 || st_trace_is_comment(line))
        return true;
    line.length -= line.data[line.length - 1] == ',';
    char place[32];
    snprintf(place, sizeof place, "line %zu", number);
    st_error cause;
    st_json *object = st_json_parse(line, OPTIONS, &cause);
    if (!object) {
        const char *column = strstr(cause.message, "column");
        return st_fail(error, "%s, %s; each line must be one JSON object", place,
                       column ? column : cause.message);
    }
    bool ok = read_request(trace, object, place, error);
    st_json_free(object);
    return ok;
}

bool st_trace_parse_json(st_trace *trace, st_str text, st_str content, st_error *error) {
    if (content.data[0] == '[')
        return read_array(trace, text, error);
    char newline = memchr(text.data, '\n', text.length) ? '\n' : '\r';
    const char *at = text.data, *end = at + text.length;
    for (size_t number = 1; at < end; number++) {
        const char *stop = memchr(at, newline, (size_t)(end - at));
        if (!read_line(trace, (st_str){at, (size_t)((stop ? stop : end) - at)}, number, error))
            return false;
        at = stop ? stop + 1 : end;
    }
    return true;
}
