/* The one forward pass: a model's weights and activations on a device, and the operations that take
 * a step's tokens to its logits. */
#pragma once

#include "kernels/kernels.h"
#include "models/checkpoint.h"

/* Whatever a model lacks is NULL. */
typedef struct {
    st_matrix *qkv, *output, *up, *down; /* `up` has the gate too */
    st_matrix *attention_norm,
        *mlp_norm; /* only if they come after: else `qkv` and `up` have them */
    bool windowed;
} st_forward_layer;

typedef struct {
    st_device *device;
    st_step_spec spec;
    const st_model *model; /* borrowed */
    uint32_t layer_count;
    st_matrix *embedding, *head; /* one matrix if the model ties them */
    st_matrix *positions, *project_in, *project_out;
    st_forward_layer *layers;
    void *residual, *queries, *attended, *output_residual;
    void *inner; /* the MLP's, and narrow embeddings at either end */
    float *logits;
    uint64_t activation_bytes;
    /* Borrowed, and set by the owner before the first pass. */
    st_step *step;
    const st_sampler *sampler;
    const st_kv_cache *cache;
} st_forward;

/* Whether or not it succeeds, release it with st_forward_free. */
bool st_forward_load(st_forward *forward, st_device *device, const st_step_spec *spec,
                     const st_model *model, const st_model_weights *weights, st_error *error);
void st_forward_free(st_forward *forward);

/* An st_forward_fn, whose context is the st_forward. It leaves a row of `logits` for each output.
 */
void st_forward_run(void *context, st_step_shape shape);
