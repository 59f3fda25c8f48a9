/* A step's scratch memory for products with codes. It is sized by the weights that the device
 * holds, so a 16-bit model pays nothing. */
#pragma once

#include <algorithm>

#include "kernels/cuda/runtime/device.h"

namespace st {

struct GemmWorkspace {
    uint16_t *staged;            /* a product's inputs, reordered or in FP8 */
    const st_matrix *staged_for; /* whose inputs the product before it has left there; or null */
    float *row_scales;           /* of those in FP8 */
    uint16_t *expanded;          /* one matrix in 16 bits */
    size_t expanded_capacity;
};

/* The most features that a layer's projection has. */
inline size_t widest_product(const st_step_spec &spec) {
    return std::max({(spec.heads + 2 * spec.kv_heads) * spec.head_dim, 2 * spec.intermediate,
                     2 * spec.experts.shared_width, spec.hidden,
                     st_recurrent_projected_width(spec.recurrent)});
}

/* Whatever the outcome, release it with gemm_workspace_free. */
bool gemm_workspace_create(Device *device, GemmWorkspace *workspace, const st_step_spec &spec,
                           st_error *error);
void gemm_workspace_free(Device *device, GemmWorkspace *workspace);

} // namespace st
