/* A step's scratch memory for experts. A *pair* is a row and one of the experts that it has chosen.
 * The pairs are sorted by expert, and a pair's place in that order is its *slot*. */
#pragma once

#include "kernels/cuda/gemm/codes.h"

namespace st {

constexpr uint32_t NOT_HELD = UINT32_MAX, LEAST_TILE_ROWS = 16;

struct Choice {
    uint32_t expert; /* among those stacked, or NOT_HELD */
    uint32_t rank;   /* among that expert's pairs, in no fixed order */
    float weight;
};

struct ExpertsWorkspace {
    float *logits;    /* [rows][the router's features] */
    Choice *choices;  /* [rows][pairs_per_row], the largest logit first */
    uint32_t *counts; /* each expert's pairs, then the blocks that are done; zero between kernels */
    uint32_t *starts; /* each expert's first slot */
    uint32_t *sources; /* [expert][rows]: the row of each of its pairs */
    RowTile *tiles;
    uint16_t *inner, *outputs; /* by slot: between an expert's layers, and after them */
    uint16_t *products;        /* [slot][2 × width], where the gate is a kernel of its own */
    uint8_t *fp8_rows;         /* the inputs of either layer, where they are multiplied in FP8 */
    float *fp8_scales;
    uint16_t *shared_inner, *shared_outputs;
};

/* Whatever the outcome, release it with experts_workspace_free. */
bool experts_workspace_create(Device *device, ExpertsWorkspace *workspace, const st_step_spec &spec,
                              st_error *error);
void experts_workspace_free(Device *device, ExpertsWorkspace *workspace);

} // namespace st
