/* What a model is, read from its folder's config.json and generation_config.json. */
#pragma once

#include <stdbool.h>

#include "base/activation.h"
#include "base/error.h"
#include "base/tensor.h"

enum { ST_MAX_EOS_TOKENS = 16, ST_MAX_HEAD_DIM = 256, ST_MAX_LAYERS = 1024 };

typedef struct st_family st_family;

/* How the model's makers would have chat sampled. What they leave out is neutral. */
typedef struct {
    float temperature, top_p, min_p, repetition_penalty;
    uint32_t top_k; /* 0 is no limit */
} st_sampling_defaults;

typedef struct {
    const st_family *family;
    uint32_t layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary;
    uint32_t embedding_width; /* if less than `hidden`, a projection at each end joins the two */
    uint32_t max_positions;

    /* Radians a position for each pair (i, i + head_dim / 2), with any scaling applied. */
    float rope_frequencies[ST_MAX_HEAD_DIM / 2];
    float rope_magnitude;    /* multiplies the sines and cosines */
    bool learned_positions;  /* a table is added to the embeddings, and the frequencies are 0 */
    uint32_t first_position; /* that table's row for position 0 */

    uint32_t window;              /* the keys that a query sees, its own included, or 0 */
    bool windowed[ST_MAX_LAYERS]; /* the layers in which it does; the others see every key */

    float norm_epsilon;
    bool layer_norms; /* otherwise they are RMS norms */
    bool plain_norms; /* with neither gain nor bias */
    bool norms_after; /* they follow each sum into the residual stream, and change the stream */
    bool final_norm;
    bool head_norms; /* an RMS norm of each query and key */

    bool gated;                                            /* the MLP is gated by SiLU */
    st_activation activation;                              /* of one that is not */
    bool tied_embeddings, qkv_bias, output_bias, mlp_bias; /* as the config states them */

    st_dtype dtype; /* the 16-bit type that "auto" means for this model */
    int32_t eos_tokens[ST_MAX_EOS_TOKENS];
    uint32_t eos_count;
    st_sampling_defaults chat_sampling;
} st_model;

/* Refuses, by name, anything that would not run as it does in transformers. */
bool st_model_read(st_model *model, const char *folder, st_error *error);

/* The bytes that the weights, and one token's keys and values, take in 16 bits. */
uint64_t st_model_weight_bytes(const st_model *model);
uint64_t st_model_kv_bytes_per_token(const st_model *model);
