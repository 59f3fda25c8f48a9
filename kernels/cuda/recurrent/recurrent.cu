#include "kernels/cuda/recurrent/recurrent.h"

#include <math.h>

#include "kernels/cuda/gemm/matrix.h"

namespace st {

bool recurrent_supports(const Device *device, const st_step_spec &spec, st_error *error) {
    st_recurrent_shape shape = spec.recurrent;
    if (shape.key_heads == 0 || st_gpu_runs_recurrent(device->architecture, shape))
        return true;
    return st_fail(error,
                   "the model's recurrent layers have keys of %u, values of %u, a convolution over "
                   "%u tokens and %u value heads to a key head, but CUDA workers run %d, %d, %d "
                   "and at most %d, from compute capability 8.0; use --device cpu",
                   shape.key_dim, shape.value_dim, shape.taps, st_recurrent_group(shape),
                   ST_RECURRENT_DIM, ST_RECURRENT_DIM, ST_RECURRENT_TAPS, ST_RECURRENT_MOST_GROUP);
}

static size_t vector_elements(const st_step_spec &spec, size_t tokens) {
    return tokens * ST_RECURRENT_DIM * (2 * spec.recurrent.key_heads + spec.recurrent.value_heads);
}

/* The stepped sequences are done before the chunks begin, so both use the same memory. */
size_t recurrent_scratch_bytes(const st_step_spec &spec) {
    size_t slots = st_gpu_states_most_slots(&spec), heads = spec.recurrent.value_heads;
    size_t sequences = st_gpu_states_count(&spec, spec.max_rows);
    return ST_MAX(vector_elements(spec, slots) * sizeof(uint16_t) +
                      slots * heads * sizeof(ChunkRow),
                  vector_elements(spec, sequences * ST_STEP_TOKENS) * sizeof(float) +
                      sequences * heads * sizeof(HeadStep));
}

static float *upload_values(Device *device, const std::vector<float> &values, st_error *error) {
    st_tensor vector = {};
    vector.data = values.data(), vector.dtype = ST_DTYPE_FP32;
    vector.rows = 1, vector.columns = values.size();
    return upload_vectors(device, &vector, 1, error);
}

static void layer_free(st_device *device, st_recurrent *layer) {
    if (!layer)
        return;
    for (float *vector : {layer->convolution, layer->rates, layer->time_biases, layer->norm})
        device->kernels->free(device, vector);
    delete layer;
}

static st_recurrent *layer_create(st_device *base, const st_recurrent_spec *spec, st_error *error) {
    Device *device = cuda_device(base);
    std::vector<float> convolution, rates;
    for (size_t tap = 0; tap < spec->shape.taps; tap++)
        for (const st_tensor &part : spec->convolution)
            for (size_t row = 0; row < part.rows; row++)
                convolution.push_back(st_tensor_value(&part, row * spec->shape.taps + tap));
    for (size_t head = 0; head < spec->shape.value_heads; head++)
        rates.push_back(expf(st_tensor_value(&spec->log_rates, head)) *
                        static_cast<float>(M_LOG2E));
    auto *layer = new st_recurrent();
    layer->norm_epsilon = spec->norm_epsilon;
    if ((layer->convolution = upload_values(device, convolution, error)) &&
        (layer->rates = upload_values(device, rates, error)) &&
        (layer->time_biases = upload_vectors(device, &spec->time_biases, 1, error)) &&
        (layer->norm = upload_vectors(device, &spec->norm, 1, error)))
        return layer;
    layer_free(device, layer);
    return nullptr;
}

static void run(st_step *step, void *out, const void *projected, const float *gates,
                const st_kv_cache *states, uint32_t place, const st_recurrent *layer) {
    const st_step_spec &spec = step->spec;
    ST_ASSERT(place < states->layers && states->head_dim == ST_RECURRENT_DIM &&
              spec.state_pages * states->block_tokens >= st_recurrent_rows(spec.recurrent));
    uint32_t slots = st_gpu_states_most_slots(&spec);
    auto *step_vectors = reinterpret_cast<float *>(step->products);
    size_t step_floats = vector_elements(spec, size_t{step->states.stepped} * ST_STEP_TOKENS);
    Recurrence r = {static_cast<uint16_t *>(out),
                    static_cast<const uint16_t *>(projected),
                    gates,
                    *states,
                    place,
                    spec.recurrent,
                    *layer,
                    reinterpret_cast<const st_state_sequence *>(step->batch_memory),
                    step->states,
                    step_vectors,
                    reinterpret_cast<HeadStep *>(step_vectors + step_floats),
                    step->products,
                    reinterpret_cast<ChunkRow *>(step->products + vector_elements(spec, slots)),
                    slots};
    if (r.plan.stepped > 0) {
        prepare_steps(step->device, r);
        step_tokens(step->device, r);
    }
    if (r.plan.chunked > 0) {
        prepare_chunks(step->device, r);
        scan_chunks(step->device, r);
        finish_chunks(step->device, r);
    }
}

const st_recurrent_calls RECURRENT = {layer_create, layer_free, run};

} // namespace st
