#include "engine/forward.h"

#include <stdlib.h>

#include "base/memory.h"

static st_matrix_spec linear_spec(const st_linear_weights *parts, uint32_t count, st_tensor norm,
                                  float norm_epsilon) {
    st_matrix_spec spec = {.part_count = count, .norm = norm, .norm_epsilon = norm_epsilon};
    for (uint32_t i = 0; i < count; i++) {
        spec.parts[i] = parts[i].weight;
        spec.biases[i] = parts[i].bias;
    }
    return spec;
}

static bool load_matrix(st_device *device, st_matrix **matrix, st_matrix_spec spec,
                        st_error *error) {
    *matrix = device->kernels->matrix_create(device, &spec, error);
    return *matrix != NULL;
}

static bool load_layer(st_device *device, st_forward_layer *layer, const st_layer_weights *weights,
                       float epsilon, st_error *error) {
    const st_linear_weights qkv[] = {weights->query, weights->key, weights->value};
    const st_linear_weights gate_up[] = {weights->gate, weights->up};
    const st_tensor none = {0};
    return load_matrix(device, &layer->qkv, linear_spec(qkv, 3, weights->attention_norm, epsilon),
                       error) &&
           load_matrix(device, &layer->output, linear_spec(&weights->output, 1, none, 0), error) &&
           load_matrix(device, &layer->gate_up, linear_spec(gate_up, 2, weights->mlp_norm, epsilon),
                       error) &&
           load_matrix(device, &layer->down, linear_spec(&weights->down, 1, none, 0), error);
}

static bool load_ends(st_forward *forward, const st_model_weights *weights, float epsilon,
                      st_error *error) {
    bool tied = weights->head.rows == 0;
    st_matrix_spec head = {.parts = {tied ? weights->embedding : weights->head},
                           .part_count = 1,
                           .norm = weights->final_norm,
                           .norm_epsilon = epsilon,
                           .embedding = tied};
    st_matrix_spec table = {.parts = {weights->embedding}, .part_count = 1, .embedding = true};
    if (!load_matrix(forward->device, &forward->head, head, error))
        return false;
    if (tied)
        forward->embedding = forward->head;
    return tied || load_matrix(forward->device, &forward->embedding, table, error);
}

static bool allocate(st_forward *forward, void **memory, uint64_t bytes, st_error *error) {
    *memory = forward->device->kernels->alloc(forward->device, bytes, error);
    forward->activation_bytes += bytes;
    if (!*memory)
        st_error_prefix(error, "activations (lower batch.rows or batch.sequences)");
    return *memory != NULL;
}

static bool allocate_activations(st_forward *forward, st_error *error) {
    const st_step_spec *spec = &forward->spec;
    uint64_t column_bytes = spec->max_rows * sizeof(uint16_t), outputs = spec->max_outputs;
    uint64_t query_bytes = column_bytes * spec->heads * spec->head_dim;
    void *logits = NULL;
    bool allocated = allocate(forward, &forward->residual, column_bytes * spec->hidden, error) &&
                     allocate(forward, &forward->queries, query_bytes, error) &&
                     allocate(forward, &forward->attended, query_bytes, error) &&
                     allocate(forward, &forward->gated, column_bytes * spec->intermediate, error) &&
                     allocate(forward, &forward->output_residual,
                              outputs * spec->hidden * sizeof(uint16_t), error) &&
                     allocate(forward, &logits, outputs * spec->vocabulary * sizeof(float), error);
    forward->logits = logits;
    return allocated;
}

bool st_forward_load(st_forward *forward, st_device *device, const st_step_spec *spec,
                     const st_model *model, const st_model_weights *weights, st_error *error) {
    *forward = (st_forward){.device = device, .spec = *spec, .layer_count = model->layers};
    forward->layers = st_alloc(model->layers, sizeof *forward->layers);
    for (uint32_t i = 0; i < model->layers; i++)
        if (!load_layer(device, &forward->layers[i], &weights->layers[i], model->norm_epsilon,
                        error))
            return false;
    return load_ends(forward, weights, model->norm_epsilon, error) &&
           allocate_activations(forward, error);
}

static void free_matrix(st_device *device, st_matrix *matrix) {
    if (matrix)
        device->kernels->matrix_free(device, matrix);
}

void st_forward_free(st_forward *forward) {
    st_device *device = forward->device;
    void *activations[] = {forward->residual, forward->queries,         forward->attended,
                           forward->gated,    forward->output_residual, forward->logits};
    for (size_t i = 0; i < ST_COUNT(activations); i++)
        if (activations[i])
            device->kernels->free(device, activations[i]);
    for (uint32_t i = 0; i < forward->layer_count; i++) {
        free_matrix(device, forward->layers[i].qkv);
        free_matrix(device, forward->layers[i].output);
        free_matrix(device, forward->layers[i].gate_up);
        free_matrix(device, forward->layers[i].down);
    }
    if (forward->embedding != forward->head)
        free_matrix(device, forward->embedding);
    free_matrix(device, forward->head);
    free(forward->layers);
    *forward = (st_forward){0};
}

/* The rest of a layer after its attention, for rows that no longer need each other. */
static void finish_layer(const st_forward *forward, const st_forward_layer *layer, void *residual,
                         const void *attended, uint32_t rows) {
    const st_kernels *kernels = forward->device->kernels;
    kernels->project_add(forward->step, residual, attended, layer->output, rows);
    kernels->project_gated(forward->step, forward->gated, residual, layer->gate_up, rows);
    kernels->project_add(forward->step, residual, forward->gated, layer->down, rows);
}

void st_forward_run(void *context, st_step_shape shape) {
    const st_forward *forward = context;
    const st_kernels *kernels = forward->device->kernels;
    st_step *step = forward->step;
    void *residual = forward->residual, *queries = forward->queries, *attended = forward->attended;
    uint32_t last = forward->layer_count - 1;

    kernels->embed(step, residual, forward->embedding, forward->sampler);
    for (uint32_t i = 0; i < last; i++) {
        kernels->project_qkv(step, queries, forward->cache, i, residual, forward->layers[i].qkv);
        kernels->attend(step, attended, queries, forward->cache, i);
        finish_layer(forward, &forward->layers[i], residual, attended, shape.rows);
    }

    /* Once the last layer's keys and values are written, only rows that need logits matter. */
    kernels->project_qkv(step, queries, forward->cache, last, residual, forward->layers[last].qkv);
    if (shape.outputs == 0)
        return;
    kernels->attend(step, attended, queries, forward->cache, last);
    if (shape.outputs < shape.rows) {
        const st_step_spec *spec = &forward->spec;
        kernels->gather_outputs(step, forward->output_residual, residual, spec->hidden);
        kernels->gather_outputs(step, queries, attended, spec->heads * spec->head_dim);
        residual = forward->output_residual;
        attended = queries;
    }
    finish_layer(forward, &forward->layers[last], residual, attended, shape.outputs);
    kernels->project_logits(step, forward->logits, residual, forward->head, shape.outputs);
}
