#include "kernels/cuda/experts/workspace.h"

namespace st {

bool experts_workspace_create(Device *device, ExpertsWorkspace *w, const st_step_spec &spec,
                              st_error *error) {
    const st_experts_shape &shape = spec.experts;
    if (shape.count == 0)
        return true;
    size_t rows = ST_MAX(spec.max_rows, spec.max_outputs), stacked = shape.count + 1;
    size_t pairs = rows * (shape.per_token + (shape.shared_width > 0));
    bool has_products =
        !device->sm90 || device->needs.reordered_experts || device->needs.experts_gate_apart;
    size_t fp8_bytes =
        ST_MAX(rows * ST_ROUND_UP(spec.hidden, 32), pairs * ST_ROUND_UP(shape.width, 32));
    size_t shared_rows = device->needs.shared_expert_apart ? rows : 0;
    return allocate(device, &w->logits, rows * (shape.count + 1), error) &&
           allocate(device, &w->choices, pairs, error) &&
           allocate_zeros(device, &w->counts, 1 + stacked, error) &&
           allocate(device, &w->starts, stacked, error) &&
           allocate(device, &w->sources, rows * stacked, error) &&
           allocate(device, &w->tiles, stacked + pairs / LEAST_TILE_ROWS, error) &&
           allocate_zeros(device, &w->inner, pairs * shape.width, error) &&
           allocate(device, &w->outputs, pairs * spec.hidden, error) &&
           allocate_zeros(device, &w->products, has_products ? 2 * pairs * shape.width : 0,
                          error) &&
           allocate(device, &w->fp8_rows, device->needs.fp8_experts ? fp8_bytes : 0, error) &&
           allocate(device, &w->fp8_scales, pairs, error) &&
           allocate(device, &w->shared_inner, shared_rows * shape.shared_width, error) &&
           allocate(device, &w->shared_outputs, shared_rows * spec.hidden, error);
}

void experts_workspace_free(Device *device, ExpertsWorkspace *w) {
    for (void *memory :
         std::initializer_list<void *>{w->logits, w->choices, w->counts, w->starts, w->sources,
                                       w->tiles, w->inner, w->outputs, w->products, w->fp8_rows,
                                       w->fp8_scales, w->shared_inner, w->shared_outputs})
        device->kernels->free(device, memory);
}

} // namespace st
