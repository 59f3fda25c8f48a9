/* A recurrent layer. Its two small gates have a matrix of their own, since quantised checkpoints
 * keep them in 16 bits, and their products stay in fp32. */
#include "engine/model/layer.h"

bool st_recurrent_load(const st_forward *forward, st_forward_layer *layer, uint32_t index,
                       const st_layer_weights *weights, st_error *error) {
    const st_model *model = forward->model;
    const st_recurrent_weights *own = &weights->recurrent;
    st_forward_recurrent *recurrent = &layer->recurrent;
    st_norm_weights norm = st_branch_input_norm(layer->described, weights->attention_norm);
    st_recurrent_spec spec = {
        .shape = forward->spec.recurrent,
        .convolution = {own->convolution[0], own->convolution[1], own->convolution[2]},
        .log_rates = own->log_rates,
        .time_biases = own->time_biases,
        .norm = own->norm,
        .norm_epsilon = model->norm.epsilon};
    st_matrix_spec gates = st_linear_spec(model, norm, own->gates, ST_COUNT(own->gates));
    gates.follows_projection = true;
    recurrent->place = st_cache_plan_place(&forward->pool->plan, model, &forward->slice,
                                           forward->slice.layers.first + index)
                           .place;
    recurrent->net = forward->device->kernels->recurrent->create(forward->device, &spec, error);
    return recurrent->net &&
           st_load_matrix(forward, &recurrent->inputs,
                          st_linear_spec(model, norm, own->inputs, ST_COUNT(own->inputs)), error) &&
           st_load_matrix(forward, &recurrent->gates, gates, error) &&
           st_branch_end_load(forward, &recurrent->output, layer->described, &own->output,
                              weights->attention_norm, weights->attention_output_norm, error);
}

void st_recurrent_run(const st_forward *forward, const st_forward_recurrent *recurrent,
                      uint32_t rows) {
    const st_kernels *kernels = forward->device->kernels;
    st_step *step = forward->step;
    kernels->project(step, forward->queries, forward->residual, recurrent->inputs,
                     ST_ACTIVATION_NONE, rows);
    kernels->project_logits(step, forward->gates, forward->residual, recurrent->gates, rows);
    kernels->recurrent->run(step, forward->attended, forward->queries, forward->gates,
                            &forward->pool->groups[ST_CACHE_STATE], recurrent->place,
                            recurrent->net);
}

void st_recurrent_free(const st_forward *forward, st_forward_recurrent *recurrent) {
    st_free_matrix(forward, recurrent->inputs);
    st_free_matrix(forward, recurrent->gates);
    st_branch_end_free(forward, &recurrent->output);
    if (recurrent->net)
        forward->device->kernels->recurrent->free(forward->device, recurrent->net);
}
