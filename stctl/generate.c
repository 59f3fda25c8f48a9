/* `stctl generate`: one completion, printed as it comes. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "stctl/command.h"
#include "stctl/output.h"

enum { DEFAULT_MAX_TOKENS = 128, MAX_PROMPT_BYTES = 1 << 30 };
enum { MAX_TOKENS = ST_FLAG_OWN, TOP_K, SEED, TEMPERATURE, TOP_P, STOP, IGNORE_EOS, FLAG_COUNT };

static const st_flag FLAGS[FLAG_COUNT] = {
    ST_COMMON_FLAGS,
    [MAX_TOKENS] = {"--max-tokens", "N"},
    [TOP_K] = {"--top-k", "N"},
    [SEED] = {"--seed", "N"},
    [TEMPERATURE] = {"--temperature", "T"},
    [TOP_P] = {"--top-p", "P"},
    [STOP] = {"--stop", "TEXT"},
    [IGNORE_EOS] = {"--ignore-eos", NULL},
};

/* Ranges are the server's to check, here and below. */
static bool add_integer(st_buf *body, const char *field, const st_arguments *given, size_t id,
                        st_error *error) {
    const char *text = st_arguments_last(given, id);
    int64_t value = 0;
    if (!text)
        return true;
    if (!st_flag_integer(FLAGS[id].name, text, INT64_MIN, INT64_MAX, &value, error))
        return st_fail(error, "%s is \"%s\"; use a whole number", FLAGS[id].name, text);
    st_buf_printf(body, ",\"%s\":%" PRId64, field, value);
    return true;
}

static bool add_number(st_buf *body, const char *field, const st_arguments *given, size_t id,
                       st_error *error) {
    const char *text = st_arguments_last(given, id);
    char *end = NULL;
    if (!text)
        return true;
    double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value))
        return st_fail(error, "%s is \"%s\"; use a number such as 0.8", FLAGS[id].name, text);
    st_buf_printf(body, ",\"%s\":", field);
    st_json_write_double(body, value);
    return true;
}

static bool add_text(st_buf *body, const char *what, st_str text, st_error *error) {
    size_t valid = st_utf8_valid_length(text);
    if (valid < text.length)
        return st_fail(error, "%s is not UTF-8 at byte %zu; convert it, as iconv does", what,
                       valid);
    st_json_write_string(body, text);
    return true;
}

static bool add_prompt(st_buf *body, const char *operand, st_error *error) {
    st_buf_puts(body, "\"prompt\":");
    if (strcmp(operand, "-") != 0)
        return add_text(body, "the prompt", st_str_from(operand), error);
    st_buf input = {0};
    bool ok = st_buf_read_stream(&input, stdin, "the standard input", MAX_PROMPT_BYTES, error) &&
              add_text(body, "the prompt", st_buf_str(&input), error);
    st_buf_free(&input);
    return ok;
}

static bool add_stops(st_buf *body, const st_arguments *given, st_error *error) {
    const char *separator = "";
    st_buf_puts(body, ",\"stop\":[");
    for (size_t i = 0; i < given->flags.count; i++) {
        if (given->flags.items[i].id != STOP)
            continue;
        st_buf_puts(body, separator);
        separator = ",";
        if (!add_text(body, "--stop", st_str_from(given->flags.items[i].value), error))
            return false;
    }
    st_buf_puts(body, "]");
    return true;
}

static bool write_body(st_buf *body, const st_invocation *invocation, st_error *error) {
    const st_arguments *given = invocation->arguments;
    st_buf_puts(body, "{");
    bool ok = add_prompt(body, invocation->operand, error) && add_stops(body, given, error) &&
              add_integer(body, "max_tokens", given, MAX_TOKENS, error) &&
              add_integer(body, "top_k", given, TOP_K, error) &&
              add_integer(body, "seed", given, SEED, error) &&
              add_number(body, "temperature", given, TEMPERATURE, error) &&
              add_number(body, "top_p", given, TOP_P, error);
    if (!st_arguments_last(given, MAX_TOKENS))
        st_buf_printf(body, ",\"max_tokens\":%d", DEFAULT_MAX_TOKENS);
    if (st_arguments_last(given, IGNORE_EOS))
        st_buf_puts(body, ",\"ignore_eos\":true");
    if (!invocation->json)
        st_buf_puts(body, ",\"stream\":true,\"stream_options\":{\"cumulative_text\":false}");
    st_buf_puts(body, "}");
    return ok;
}

typedef struct {
    bool begun, finished;
} progress;

static bool print_delta(void *context, const st_json *object, st_str text, st_error *error) {
    (void)text;
    progress *seen = context;
    st_str delta = {0};
    st_json_string(st_json_get(object, "delta"), &delta);
    st_output_text(stdout, delta);
    *seen = (progress){.begun = true, .finished = st_json_get(object, "finish_reason") != NULL};
    return st_output_flush(error);
}

static st_exit stream(const st_client *client, const char *body, st_error *error) {
    progress seen = {0};
    st_call call = {"/generate", body, .streamed = true, .on_reply = print_delta, .context = &seen};
    st_exit outcome = st_client_call(client, &call, error);
    if (seen.begun)
        putchar('\n');
    if (outcome != ST_EXIT_OK || seen.finished)
        return outcome;
    st_error_set(error, "the stream ended before the completion did; see the server's log");
    return ST_EXIT_FAILED;
}

static st_exit run(const st_invocation *invocation, st_error *error) {
    st_buf body = {0};
    st_exit outcome = ST_EXIT_USAGE;
    if (write_body(&body, invocation, error)) {
        st_call whole = {"/generate", body.data, .on_reply = st_output_json};
        outcome = invocation->json ? st_client_call(&invocation->client, &whole, error)
                                   : stream(&invocation->client, body.data, error);
    }
    st_buf_free(&body);
    return outcome;
}

const st_command ST_COMMAND_GENERATE = {
    .name = "generate",
    .operand = "PROMPT",
    .summary = "Stream a completion of PROMPT, or of the standard input if it is -",
    .help = "  --max-tokens N   the most tokens to generate (128)\n"
            "  --temperature T  0 is greedy (1)\n"
            "  --top-p P        draw from the likeliest tokens that add up to P\n"
            "  --top-k N        draw from the N likeliest tokens\n"
            "  --seed N         makes the draws repeatable\n"
            "  --stop TEXT      end before this text; may be repeated\n"
            "  --ignore-eos     go on past the end-of-sequence token\n"
            "\nExample: stctl generate \"The capital of France is\" --temperature 0\n",
    .flags = FLAGS,
    .flag_count = FLAG_COUNT,
    .run = run,
};
