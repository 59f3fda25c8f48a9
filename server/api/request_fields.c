#include "server/api/request_fields.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/utf8.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 1024, MAX_STOP_TOKENS = 1024, MAX_BIAS = 100 };

/* Plain decimal only, so that distinct keys are distinct tokens. */
static bool read_token_key(st_str key, uint32_t vocabulary, int32_t *token) {
    int64_t value = 0;
    if (key.length == 0 || (key.length > 1 && key.data[0] == '0'))
        return false;
    for (size_t i = 0; i < key.length; i++) {
        if (key.data[i] < '0' || key.data[i] > '9')
            return false;
        value = value * 10 + (key.data[i] - '0');
        if (value >= vocabulary)
            return false;
    }
    *token = (int32_t)value;
    return true;
}

static bool read_biases(st_request *request, const st_body *body) {
    const st_json *biases = st_json_get(body->object, "logit_bias");
    uint32_t vocabulary = body->served->model.vocabulary;
    if (biases &&
        (st_json_type_of(biases) != ST_JSON_OBJECT || st_json_count(biases) > ST_MAX_LOGIT_BIASES))
        return st_refuse_field(body->failure, "logit_bias",
                               "logit_bias must be an object such as {\"42\": -5}, with at most %d "
                               "token ids",
                               ST_MAX_LOGIT_BIASES);
    ST_JSON_FOREACH (member, biases) {
        st_str key = st_json_key(member);
        int32_t token = 0;
        double bias = 0;
        if (!read_token_key(key, vocabulary, &token))
            return st_refuse_field(body->failure, "logit_bias",
                                   "logit_bias's keys must be token ids from 0 to %u, not \"%.*s\"",
                                   vocabulary - 1, (int)ST_MIN(key.length, 40), key.data);
        if (!st_json_number(member, &bias) || bias < -MAX_BIAS || bias > MAX_BIAS)
            return st_refuse_field(body->failure, "logit_bias",
                                   "logit_bias[\"%d\"] must be a number from -%d to %d", token,
                                   MAX_BIAS, MAX_BIAS);
        ST_PUSH(&request->biases, (st_logit_bias){token, (float)bias});
    }
    return true;
}

bool st_request_read_sampling(st_request *request, const st_body *body) {
    st_sampling *sampling = &request->sampling;
    int64_t top_k = sampling->top_k, seed = (int64_t)sampling->seed;
    st_str salt = {0};
    if (!st_body_string(body, "cache_salt", &salt) ||
        !st_body_float(body, "temperature", 0, 1e6, &sampling->temperature) ||
        !st_body_float(body, "top_p", 0, 1, &sampling->top_p) ||
        !st_body_float(body, "min_p", 0, 1, &sampling->min_p) ||
        !st_body_float(body, "presence_penalty", -2, 2, &sampling->presence_penalty) ||
        !st_body_float(body, "frequency_penalty", -2, 2, &sampling->frequency_penalty) ||
        !st_body_float(body, "repetition_penalty", 0.01, 100, &sampling->repetition_penalty) ||
        !st_body_integer(body, "top_k", -1, INT64_MAX, &top_k) ||
        !st_body_integer(body, "seed", INT64_MIN, INT64_MAX, &seed))
        return false;
    /* What is too small for a float behaves as its limit does. */
    if (sampling->temperature < FLT_MIN || sampling->top_p < FLT_MIN) {
        sampling->temperature = 0;
        sampling->top_p = 1;
    }
    sampling->top_k = top_k > 0 && top_k < body->served->model.vocabulary ? (uint32_t)top_k : 0;
    sampling->seed = (uint64_t)seed;
    request->seeded = st_json_get(body->object, "seed") != NULL;
    st_buf_append_str(&request->cache_salt, salt);
    return read_biases(request, body);
}

static bool add_stop(st_request *request, const st_body *body, const st_json *value) {
    st_str text;
    if (!st_json_string(value, &text) || text.length == 0 || text.length > MAX_STOP_BYTES ||
        request->stops.count == MAX_STOPS)
        return st_refuse_field(body->failure, "stop",
                               "stop must be a string of 1 to %d bytes, or an array of at most %d "
                               "such strings",
                               MAX_STOP_BYTES, MAX_STOPS);
    ST_PUSH(&request->stops, (st_str){st_str_copy(text), text.length});
    return true;
}

static bool read_stop_strings(st_request *request, const st_body *body) {
    const st_json *stop = st_json_get(body->object, "stop");
    if (stop && st_json_type_of(stop) != ST_JSON_ARRAY)
        return add_stop(request, body, stop);
    ST_JSON_FOREACH (item, stop)
        if (!add_stop(request, body, item))
            return false;
    return true;
}

bool st_request_read_stops(st_request *request, const st_body *body) {
    const st_model *model = &body->served->model;
    bool ignore_eos = false;
    if (!read_stop_strings(request, body) || !st_body_bool(body, "ignore_eos", &ignore_eos) ||
        !st_body_tokens(body, "stop_token_ids", &request->stop_tokens))
        return false;
    if (request->stop_tokens.count > MAX_STOP_TOKENS)
        return st_refuse_field(body->failure, "stop_token_ids",
                               "stop_token_ids may hold at most %d ids", MAX_STOP_TOKENS);
    for (uint32_t i = 0; !ignore_eos && i < model->eos_count; i++)
        ST_PUSH(&request->stop_tokens, model->eos_tokens[i]);
    return true;
}

/* More than the queue holds could never be admitted. */
static uint32_t most_choices(const st_config *config) {
    return ST_MIN(config->limits.choices, config->limits.queued_requests);
}

bool st_request_read_choices(st_request *request, const st_body *body) {
    int64_t n = request->n;
    bool beam_search = false;
    if (!st_body_integer(body, "n", 1, most_choices(body->config), &n) ||
        !st_body_bool(body, "use_beam_search", &beam_search))
        return false;
    request->n = (uint32_t)n;
    int64_t best_of = n;
    if (!st_body_integer(body, "best_of", n, n, &best_of))
        return st_refuse_field(body->failure, "best_of",
                               "best_of must equal n, which is %u; ask for more choices with n, "
                               "and rank them by their logprobs",
                               request->n);
    return !beam_search ||
           st_refuse_field(body->failure, "use_beam_search",
                           "use_beam_search must be false: there is no beam search");
}

/* Tokenizing megabytes takes seconds of a pool thread, so a text that looks far too long is judged
 * by ever longer beginnings. Cutting it changes only the last few tokens. */
static bool begins_past_context(const st_served_model *served, st_str text) {
    enum { FIRST_BYTES_A_TOKEN = 8, CUT_TOKENS = 1024 };
    size_t most = (size_t)served->max_context + CUT_TOKENS;
    st_tokens tokens = {0};
    st_error ignored; /* the whole text will meet it again */
    for (size_t bytes = most * FIRST_BYTES_A_TOKEN; bytes < text.length / 2 && tokens.count <= most;
         bytes *= 2) {
        st_str beginning = {text.data, st_utf8_valid_length((st_str){text.data, bytes})};
        tokens.count = 0;
        st_tokenizer_encode(served->tokenizer, beginning, false, &tokens, &ignored);
    }
    free(tokens.items);
    return tokens.count > most;
}

/* The new prompt's tokens, or NULL. */
static st_tokens *begin_prompt(st_request *request, const st_body *body) {
    if ((request->prompts.count + 1) * request->n > most_choices(body->config)) {
        st_failure_set(body->failure, 400, "invalid_value", "prompt",
                       "the number of prompts times n may be at most %u; send fewer at once, or "
                       "raise limits.choices",
                       most_choices(body->config));
        return NULL;
    }
    ST_PUSH(&request->prompts, (st_prompt){0});
    return &request->prompts.items[request->prompts.count - 1].tokens;
}

static bool check_prompt(const st_tokens *tokens, const st_body *body, const char *name) {
    if (tokens->count > body->served->max_context)
        return st_refuse(
            body->failure, 400, "context_length_exceeded", name,
            "the prompt's %zu tokens are more than the context of %u tokens; shorten it",
            tokens->count, body->served->max_context);
    return tokens->count > 0 ||
           st_refuse_field(body->failure, name, "the prompt is empty; give at least one token");
}

bool st_request_add_text(st_request *request, const st_body *body, const char *name, st_str text,
                         bool add_special_tokens) {
    st_tokens *tokens = begin_prompt(request, body);
    if (!tokens)
        return false;
    if (begins_past_context(body->served, text))
        return st_refuse(
            body->failure, 400, "context_length_exceeded", name,
            "the prompt's %zu bytes hold more than the context of %u tokens; shorten it",
            text.length, body->served->max_context);
    st_error error;
    if (!st_tokenizer_encode(body->served->tokenizer, text, add_special_tokens, tokens, &error))
        return st_refuse_field(body->failure, name, "the prompt cannot be tokenized: %s",
                               error.message);
    for (size_t i = 0; i < tokens->count; i++)
        if ((uint32_t)tokens->items[i] >= body->served->model.vocabulary)
            return st_refuse_field(body->failure, name,
                                   "the prompt holds token %d, which the tokenizer has but the "
                                   "model lacks; leave it out",
                                   tokens->items[i]);
    return check_prompt(tokens, body, name);
}

bool st_request_add_prompt(st_request *request, const st_body *body, const st_json *prompt,
                           bool add_special_tokens) {
    st_str text;
    if (st_json_string(prompt, &text))
        return st_request_add_text(request, body, "prompt", text, add_special_tokens);
    if (st_json_type_of(prompt) != ST_JSON_ARRAY)
        return st_refuse_field(body->failure, "prompt",
                               "prompt is required, as a string or an array of token ids");
    st_tokens *tokens = begin_prompt(request, body);
    return tokens &&
           st_body_token_array(body, "prompt", prompt, body->served->model.vocabulary, tokens) &&
           check_prompt(tokens, body, "prompt");
}

bool st_request_limit_output(st_request *request, const st_body *body, const char *name,
                             int64_t max_tokens) {
    uint32_t max_context = body->served->max_context;
    size_t prompt = 0;
    for (size_t i = 0; i < request->prompts.count; i++)
        prompt = ST_MAX(prompt, request->prompts.items[i].tokens.count);
    const char *source = st_json_get(body->object, "prompt") ? "prompt" : "messages";
    if (max_tokens > (int64_t)max_context - (int64_t)prompt)
        return st_refuse(body->failure, 400, "context_length_exceeded",
                         prompt < max_context ? name : source,
                         "the prompt's %zu tokens and %s of %" PRId64 " are more than the context "
                         "of %u tokens; shorten the prompt or lower %s",
                         prompt, name, max_tokens, max_context, name);
    request->max_tokens = (uint32_t)max_tokens;
    return true;
}

bool st_request_check_repeats(const st_body *body, const char *name, uint64_t bytes) {
    uint64_t most = body->config->limits.buffered_bytes / 4;
    return bytes <= most ||
           st_refuse_field(body->failure, name,
                           "the reply would repeat its prompts in about %" PRIu64 " bytes, over a "
                           "quarter of limits.buffered_bytes; stream it, or lower n or logprobs",
                           bytes);
}
