/* What a model is, read from its folder's config.json and generation_config.json. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/tensor.h"

enum { ST_MAX_EOS_TOKENS = 16, ST_MAX_HEAD_DIM = 256 };

typedef struct st_family st_family;

typedef struct {
    const st_family *family;
    uint32_t layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary;
    uint32_t max_positions;
    float norm_epsilon;
    /* Radians a position for each pair (i, i + head_dim / 2), with any scaling applied. */
    float rope_frequencies[ST_MAX_HEAD_DIM / 2];
    float rope_magnitude; /* multiplies the sines and cosines */
    st_dtype dtype;       /* the 16-bit type that "auto" means for this model */
    int32_t eos_tokens[ST_MAX_EOS_TOKENS];
    uint32_t eos_count;
    bool tied_embeddings, qkv_bias, output_bias, mlp_bias; /* as the config states them */
} st_model;

/* Refuses, by name, anything that would not run as it does in transformers. */
bool st_model_read(st_model *model, const char *folder, st_error *error);

/* The bytes that the weights, and one token's keys and values, take in 16 bits. */
uint64_t st_model_weight_bytes(const st_model *model);
uint64_t st_model_kv_bytes_per_token(const st_model *model);
