/* What `stserve --profile` measured on one device, and its file. It holds the measurements and not
 * a fit to them, so that a file stays good when the planner's model changes. */
#pragma once

#include "base/memory.h"
#include "base/text.h"
#include "scheduler/worker/cost_model.h"

/* Version 2 adds experts and quantised weights. A profile that has neither is written as version 1.
 */
enum { ST_PROFILE_VERSION = 2 };

/* The sizes of a model that its time depends on. */
typedef struct {
    uint32_t layers, hidden, intermediate, heads, kv_heads, head_dim, vocabulary;
    uint32_t mlp_matrices; /* 3 if it is gated, and otherwise 2 */
    /* With experts, `intermediate` is the width of all those that one token uses. */
    uint32_t experts, experts_per_token;
    uint32_t quantized_bits; /* of the narrowest weights, or 0 if none are quantised */
} st_model_shape;

/* From a pointer to an st_model, which the scheduler does not know. */
#define ST_MODEL_SHAPE(model)                                                                      \
    ((st_model_shape){(model)->layers, (model)->hidden, st_model_active_width(model),              \
                      (model)->heads, (model)->kv_heads, (model)->head_dim, (model)->vocabulary,   \
                      (model)->layer[0].mlp.kind == ST_MLP_PLAIN ? 2 : 3, (model)->experts.count,  \
                      (model)->experts.per_token, st_model_quantized_bits(model)})

typedef struct {
    st_step_work work;
    double seconds;
} st_timed_step;

typedef struct {
    char *device, *backend, *dtype;
    uint32_t cpu_threads; /* of a CPU's, if the config stated them; or 0 */
    st_model_shape model;
    struct {
        uint64_t total_bytes;
        uint64_t workspace_bytes; /* all that a rank took but its weights and its pool */
        uint64_t link_bytes;      /* set aside for each link to another rank */
        uint64_t pool_tokens;
    } memory;
    struct {
        uint32_t rows, sequences, tile_rows;
    } batch;
    ST_VECTOR(st_timed_step) steps; /* some only decode, and some have prefill */
} st_profile;

bool st_profile_is_of_cpu(const st_profile *profile);

/* Refuses a model whose step times cannot be had by scaling the profile's. `is_hybrid` if it
 * has recurrent layers, or heads of two shapes. */
bool st_profile_check_model(const st_profile *profile, st_model_shape model, bool is_hybrid,
                            st_error *error);

void st_profile_write(const st_profile *profile, st_buf *out);
/* Whatever the outcome, release the zero-initialised profile with st_profile_free. */
bool st_profile_parse(st_profile *profile, st_str text, st_error *error);
void st_profile_free(st_profile *profile);
