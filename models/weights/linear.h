/* Binds a linear layer in whichever format its tensors have, and cuts and joins the results. */
#pragma once

#include "models/weights/binder.h"

typedef struct {
    const char *module; /* NULL for a stack */
    const char *stem;   /* of its tensors' names: "<module>.weight", or the stack's name */
    uint32_t outputs, inputs;
    uint32_t stacked, index; /* as in st_shape */
    uint8_t scheme;          /* what the config says of it */
    bool bias, transposed;
    float gain; /* a dummy multiplies the size of its input by this */
} st_linear_need;

st_linear_weights st_bind_linear(st_binder *b, st_linear_need need);

st_linear_weights st_linear_outputs(st_binder *b, st_linear_weights whole, st_range outputs);
/* Outputs that recur in a fused layer: `count` of them from `first`, in every `period`. */
typedef struct {
    uint32_t first, count, period;
} st_bands;

/* Those outputs, in order. If that would part a group of quantised rows, the result is plain. */
st_linear_weights st_linear_bands(st_binder *b, st_linear_weights whole, st_bands bands);
/* A stage's products are summed, so only its first rank keeps the bias. */
st_linear_weights st_linear_inputs(st_binder *b, st_linear_weights whole, st_range inputs,
                                   const st_slice *slice);

/* Gives a weight its values in plain form. */
void st_linear_expand(st_binder *b, st_weight *weight);

/* Makes weights fit to be parts of one matrix. If they differ in form or in the order of their
 * inputs they are all expanded, since quantising any of them again would change its values. */
void st_linear_join(st_binder *b, st_weight *const *parts, size_t count);

/* Whether the weights have this module, in any format. */
bool st_has_linear(const st_binder *b, const char *module);
