/* The fields that mean the same on every route that generates, read into an st_request. */
#pragma once

#include "server/api/body.h"

/* temperature, top_p, top_k, min_p, the three penalties, seed and logit_bias. */
bool st_request_read_sampling(st_request *request, const st_body *body);

/* stop, stop_token_ids and ignore_eos. */
bool st_request_read_stops(st_request *request, const st_body *body);

/* n, best_of and use_beam_search. */
bool st_request_read_choices(st_request *request, const st_body *body);

/* `prompt`, as text or token ids. */
bool st_request_read_prompt(st_request *request, const st_body *body);

/* Sets the limit, if it fits in the context with the prompt, which has been read. */
bool st_request_limit_output(st_request *request, const st_body *body, int64_t max_tokens);
