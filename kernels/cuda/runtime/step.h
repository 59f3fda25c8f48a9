/* What a CUDA device keeps for running steps: the loaded batch, scratch memory and graphs. */
#pragma once

#include <array>
#include <map>

#include "kernels/cuda/experts/workspace.h"
#include "kernels/cuda/gemm/workspace.h"
#include "kernels/cuda/runtime/batch.h"

namespace st {
/* Up to this many rows of products stay in fp32 for their epilogue, which then costs nothing. */
constexpr uint32_t UNROUNDED_ROWS = 128;
} // namespace st

struct st_step {
    st::Device *device;
    st_step_spec spec;
    st_decode_grid decode_grid;
    std::array<st::Batch, ST_MAX_LANES> lanes; /* of the loaded batch, in `batch_memory` */
    st::Batch &batch = lanes[0];
    st_gpu_states states;
    char *batch_memory;
    struct {
        char *memory; /* pinned */
        cudaEvent_t copied;
    } staging[ST_STEPS_IN_FLIGHT + 1];
    uint32_t loads;

    float *rotations[ST_MAX_ROPES]; /* [max_context][dims]: cosines, then sines */
    uint16_t *normed;               /* [max_rows][hidden] */
    float *norm_factors;            /* [max_rows] */
    uint16_t *products;             /* a cuBLASLt product, on its way to an epilogue kernel */
    size_t product_bytes;           /* attention and recurrent layers borrow that memory too */
    float *partials;       /* decode attention's results for heads that span several runs */
    uint16_t *part_values; /* and the scores: attention over shared prefixes */
    float *part_scores;
    uint32_t *counters;     /* one a decode run, then prefill's; zero between kernels */
    st::ScratchNeeds needs; /* that the two workspaces meet */
    st::GemmWorkspace gemm;
    st::ExpertsWorkspace experts;

    /* Decode-only forward passes, by padded rows: without shared prefixes, and with them. */
    std::map<uint32_t, std::array<cudaGraphExec_t, 2>> graphs;
    cudaGraphExec_t graph; /* the loaded batch's, if it has one */
};

namespace st {

st_step *step_create(st_device *device, const st_step_spec *spec, st_error *error);
void step_free(st_step *step);
/* Grows every step's scratch memory to what the weights loaded so far need. */
bool meet_scratch_needs(Device *device, st_error *error);
st_step_shape step_load(st_step *step, const st_batch_sequence *sequences, uint32_t count);
void step_record(st_step *step, st_forward_fn *forward, void *context);
void step_run(st_step *step, st_forward_fn *forward, void *context);

} // namespace st
