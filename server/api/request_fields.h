/* The fields that mean the same on every route that generates, read into an st_request. */
#pragma once

#include "server/api/body.h"

/* temperature, top_p, top_k, min_p, the three penalties, seed, logit_bias and cache_salt. */
bool st_request_read_sampling(st_request *request, const st_body *body);

/* stop, stop_token_ids and ignore_eos. */
bool st_request_read_stops(st_request *request, const st_body *body);

/* n, best_of and use_beam_search. */
bool st_request_read_choices(st_request *request, const st_body *body);

/* Adds a prompt from the field `prompt` or an item of it: text, or an array of token ids. */
bool st_request_add_prompt(st_request *request, const st_body *body, const st_json *prompt,
                           bool add_special_tokens);
/* Adds a prompt of text that was made from the field `name`. */
bool st_request_add_text(st_request *request, const st_body *body, const char *name, st_str text,
                         bool add_special_tokens);

/* Sets the limit that the field `name` gave, if it fits in the context with every prompt. */
bool st_request_limit_output(st_request *request, const st_body *body, const char *name,
                             int64_t max_tokens);

/* A short body can ask for a long prompt to come back n times over. Refuses a whole reply that
 * would spend too many `bytes` on that, blaming the field `name`. */
bool st_request_check_repeats(const st_body *body, const char *name, uint64_t bytes);
