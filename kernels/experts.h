/* A mixture of experts. A router chooses a few gated MLPs for each row, and the layer's output is
 * the weighted sum of theirs. The calls are queued like the operations of kernels.h. */
#pragma once

#include "base/activation.h"
#include "base/error.h"
#include "base/experts.h"
#include "base/weight.h"

typedef struct st_device st_device;
typedef struct st_step st_step;
typedef struct st_experts st_experts;

typedef struct {
    st_weight gate, up;                      /* [width][hidden], as two parts of one matrix */
    st_weight down;                          /* [hidden][width] */
    st_tensor gate_bias, up_bias, down_bias; /* all or none */
} st_expert_weights;

typedef struct {
    st_tensor norm; /* the gain of the RMS norm that the router and the experts read through */
    float norm_epsilon;

    /* A row's `per_token` experts are those with the largest logits, taken in fp32. Of two equal
     * logits the earlier expert wins. */
    st_tensor router, router_bias; /* [all experts][hidden]; the bias may be absent */
    uint32_t per_token;
    st_router_kind router_kind;
    st_gate gate;
    /* Gemma 4's, and otherwise absent. The router reads through a gain
     * of its own, and each expert's scale multiplies its weight. There is then no shared expert. */
    st_tensor router_norm, expert_scales; /* [hidden], and [all experts] */

    /* The experts that this rank holds: at least one. The layer's others add nothing here. All
     * gates and ups share a format, group sizes and a scale type, and so do all downs. */
    const st_expert_weights *experts;
    uint32_t first_expert, expert_count;

    /* An expert that every row uses, or no rows for none. Its weight in the sum is
     * sigmoid(norm(x) · shared_gate), or 1 if `shared_gate` is absent. */
    st_expert_weights shared;
    st_tensor shared_gate; /* [1][hidden] */
} st_experts_spec;

typedef struct {
    uint64_t runs;         /* of the layer, so far */
    uint64_t experts_read; /* the distinct held experts that each run's rows chose, summed */
} st_experts_usage;

typedef struct {
    /* The spec's tensors are not needed once this returns. */
    st_experts *(*create)(st_device *device, const st_experts_spec *spec, st_error *error);
    void (*free)(st_device *device, st_experts *experts);

    /* x[rows][hidden] += the layer's output for x. Without `add` the output replaces x, as on a
     * stage's other ranks. A row's experts are summed in an order that depends on that row alone.
     */
    void (*run)(st_step *step, void *x, const st_experts *experts, bool add, uint32_t rows);

    /* Of the runs that have ended. It does not wait. */
    st_experts_usage (*usage)(st_device *device, const st_experts *experts);
} st_experts_calls;
