/* A layer's MLP, plain or gated, and its sum with the experts that may stand beside it. */
#include "engine/model/layer.h"

bool st_mlp_load(const st_forward *forward, st_forward_layer *layer,
                 const st_layer_weights *weights, st_error *error) {
    const st_layer *described = layer->described;
    const st_linear_weights gate_up[] = {weights->mlp.gate, weights->mlp.up};
    st_norm_weights norm = st_branch_input_norm(described, weights->mlp_norm);
    st_matrix_spec up = described->mlp.kind == ST_MLP_GATED
                            ? st_linear_spec(forward->model, norm, gate_up, 2)
                            : st_linear_spec(forward->model, norm, &weights->mlp.up, 1);
    if (described->mlp.beside_experts &&
        !(st_load_norm(forward, &layer->mlp.output_norm, weights->mixture.mlp_output_norm, error) &&
          st_load_norm(forward, &layer->mlp.experts_output_norm, weights->mixture.output_norm,
                       error)))
        return false;
    if (!st_branch_end_load(forward, &layer->mlp.down, described, &weights->mlp.down,
                            weights->mlp_norm, weights->mlp_output_norm, error))
        return false;
    if (described->mlp.kind == ST_MLP_GATED)
        up.only_reader = layer->mlp.down.matrix;
    return st_load_matrix(forward, &layer->mlp.up, up, error) &&
           (described->mlp.kind != ST_MLP_GATED_BY_ACTIVATION ||
            st_load_matrix(forward, &layer->mlp.gate,
                           st_linear_spec(forward->model, norm, gate_up, 1), error));
}

/* The experts work in place, so they get a copy of the residual once `inner` is spent. */
static void end_beside_experts(const st_forward *forward, const st_forward_layer *layer,
                               void *residual, uint32_t rows) {
    const st_kernels *kernels = forward->device->kernels;
    st_step *step = forward->step;
    void *mixed = forward->inner;
    st_branch_end_project(forward, &layer->mlp.down, forward->inner, rows);
    kernels->normalize(step, forward->branch, layer->mlp.output_norm, rows);
    kernels->combine(step, mixed, residual, ST_COMBINE_COPY, rows, forward->spec.hidden);
    kernels->experts->run(step, mixed, layer->experts, false, rows);
    st_sum_over_stage(forward, mixed, rows);
    kernels->normalize(step, mixed, layer->mlp.experts_output_norm, rows);
    kernels->combine(step, forward->branch, mixed, ST_COMBINE_ADD, rows, forward->spec.hidden);
    st_branch_end_add(forward, &layer->mlp.down, residual, rows);
}

void st_mlp_run(const st_forward *forward, const st_forward_layer *layer, void *residual,
                uint32_t rows) {
    const st_kernels *kernels = forward->device->kernels;
    const st_mlp_layer *described = &layer->described->mlp;
    st_step *step = forward->step;
    if (described->kind == ST_MLP_GATED) {
        kernels->project_gated(step, forward->inner, residual, layer->mlp.up, rows);
    } else if (described->kind == ST_MLP_PLAIN) {
        kernels->project(step, forward->inner, residual, layer->mlp.up, described->activation,
                         rows);
    } else {
        kernels->project(step, forward->branch, residual, layer->mlp.gate, described->activation,
                         rows);
        kernels->project(step, forward->inner, residual, layer->mlp.up, ST_ACTIVATION_NONE, rows);
        kernels->combine(step, forward->inner, forward->branch, ST_COMBINE_MULTIPLY, rows,
                         forward->spec.intermediate);
    }
    if (described->beside_experts)
        end_beside_experts(forward, layer, residual, rows);
    else
        st_branch_end_run(forward, &layer->mlp.down, residual, forward->inner, rows);
}

void st_mlp_free(const st_forward *forward, st_forward_mlp *mlp) {
    st_free_matrix(forward, mlp->gate);
    st_free_matrix(forward, mlp->up);
    st_free_matrix(forward, mlp->output_norm);
    st_free_matrix(forward, mlp->experts_output_norm);
    st_branch_end_free(forward, &mlp->down);
}
