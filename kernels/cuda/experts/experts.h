/* A layer of experts on a CUDA device. */
#pragma once

#include "kernels/cuda/gemm/matrix.h"

namespace st {

/* One layer of every held expert, stacked. */
struct ExpertStack {
    Codes codes;
    uint32_t features;       /* of one expert */
    float *bias;             /* or null */
    uint32_t *column_inputs; /* [expert][inputs], or null */
};

struct Router {
    uint32_t count, per_token, first_held, held;
    /* 1 if the shared expert is stacked after the held ones, and is one more pair of every row. */
    uint32_t shared;
    st_router_kind kind;
    float *bias;                          /* or null */
    float unscale;                        /* of the router's products */
    st_experts_usage *usage, *host_usage; /* on the device, and a copy that it keeps for the host */

    __host__ __device__ uint32_t stacked() const {
        return held + shared;
    }

    __host__ __device__ uint32_t pairs_per_row() const {
        return per_token + shared;
    }
};

extern const st_experts_calls EXPERTS;

st_experts *experts_create(st_device *device, const st_experts_spec *spec, st_error *error);
void experts_free(st_device *device, st_experts *experts);

} // namespace st

struct st_experts {
    st::Router router;
    st_matrix *norm;
    /* The router's weights, then the shared expert's gate if it has one. The norm's gains are
     * folded in, and its factor is left to the routing. */
    st_matrix *logits;
    st_gate gate;
    float *scales;    /* of each expert's weight in the sum, held or not; or null */
    bool gates_apart; /* the gate and the scales are a kernel of their own */
    bool takes_fp8_rows;
    st::ExpertStack gate_up, down;
    st_matrix *shared_gate_up, *shared_down; /* of a shared expert that is not stacked; or null */
};
