/* How a sequence's tokens are drawn, and what a draw gives back. The front fills these in, the wire
 * carries them and the device obeys them. */
#pragma once

#include <stdint.h>

enum { ST_MAX_TOP_LOGPROBS = 20, ST_MAX_LOGIT_BIASES = 1024 };

/* Applied in this order: bias, repetition penalty (prompt and output), frequency and presence
 * penalties (output alone), temperature, min_p, top_k, top_p. */
typedef struct {
    uint64_t seed;
    uint32_t choice;   /* which of a request's n sequences this is */
    float temperature; /* 0 is greedy, and ties go to the lowest id */
    float top_p, min_p;
    uint32_t top_k; /* 0 is no limit */
    float presence_penalty, frequency_penalty, repetition_penalty;
    int32_t logprobs; /* -1: none. k: the token's own and the k likeliest, from the raw logits */
} st_sampling;

typedef struct {
    int32_t token;
    float bias;
} st_logit_bias;

typedef struct {
    int32_t token;
    float logprob;
} st_token_logprob;
