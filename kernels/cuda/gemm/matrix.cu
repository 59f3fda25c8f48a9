#include "kernels/cuda/gemm/matrix.h"

#include <math.h>
#include <vector>

#include "kernels/cuda/gemm/quantize_rows.h"
#include "kernels/cuda/gemm/tensor_value.cuh"
#include "kernels/cuda/runtime/launch.cuh"
#include "kernels/cuda/runtime/step.h"
#include "kernels/cuda/runtime/upload.h"

namespace st {

constexpr size_t STAGING_BYTES = 64 << 20;
constexpr int THREADS = 256;

/* A block converts one row. `source` is in device memory, and may be `to` itself. */
template <st_dtype TYPE>
static __global__ void convert_rows(uint16_t *to, st_tensor source, const float *gain) {
    wait_for_earlier_kernels();
    for (uint32_t column = threadIdx.x; column < source.columns; column += THREADS) {
        size_t index = size_t{blockIdx.x} * source.columns + column;
        // Rounded first, so that the model is the one that every back end holds.
        float value = unpack<TYPE>(pack<TYPE>(tensor_value(source, index), 0)).x *
                      (gain ? gain[column] : 1.0F);
        to[index] = static_cast<uint16_t>(pack<TYPE>(value, 0));
    }
}

static void convert(Device *device, uint16_t *to, const st_tensor &source, const float *gain) {
    launch(device, {"convert_rows", source.rows, THREADS}, ST_KERNEL_FOR(device, convert_rows), to,
           source, gain);
}

/* 16-bit values are converted where they land; fp32 ones pass through a staging buffer. */
static bool upload_part(Device *device, uint16_t *to, const st_tensor &part, const float *gain,
                        st_error *error) {
    if (!part.data) {
        convert(device, to, part, gain);
        return true;
    }
    size_t row_bytes = part.columns * st_dtype_bytes(part.dtype);
    bool staged = part.dtype == ST_DTYPE_FP32;
    size_t most_rows =
        staged ? ST_MIN(ST_CEIL_DIV(STAGING_BYTES, row_bytes), part.rows) : part.rows;
    void *landing = staged ? device_alloc(device, most_rows * row_bytes, error) : to;
    if (!landing)
        return false;
    for (size_t row = 0; row < part.rows; row += most_rows) {
        st_tensor piece = part;
        piece.data = landing;
        piece.rows = ST_MIN(most_rows, part.rows - row);
        upload_in_parallel(device, landing, static_cast<const char *>(part.data) + row * row_bytes,
                           piece.rows * row_bytes);
        if (gain || part.dtype != device->dtype)
            convert(device, to + row * part.columns, piece, gain);
    }
    if (staged)
        device->kernels->free(device, landing);
    return true;
}

float *upload_vectors(Device *device, const st_tensor *vectors, size_t count, st_error *error,
                      float scale) {
    std::vector<float> values;
    for (const st_tensor *vector = vectors; vector < vectors + count; vector++)
        for (size_t i = 0; i < size_t{vector->rows} * vector->columns; i++)
            values.push_back(st_tensor_value(vector, i) * scale);
    values.resize(ST_ROUND_UP(values.size(), 4));
    size_t bytes = values.size() * sizeof(float);
    void *memory = device_alloc(device, bytes, error);
    if (memory)
        device->kernels->upload(device, memory, values.data(), bytes);
    return static_cast<float *>(memory);
}

/* In fp16 a small gain times a small weight would lose its low bits, so the gains are scaled by a
 * power of two until the largest is from 16 to 32. Weights of up to 2,047 still fit. */
static float folding_scale(const st_tensor &gain) {
    float largest = 0;
    for (size_t i = 0; i < gain.columns; i++)
        largest = fmaxf(largest, fabsf(st_tensor_value(&gain, i)));
    return isnormal(largest) ? ldexpf(1, 4 - ST_MAX(ilogbf(largest), -24)) : 1;
}

bool check_width(uint32_t inputs, st_error *error) {
    return inputs % 8 == 0 || st_fail(error,
                                      "the model has a layer %u wide, but CUDA workers need "
                                      "multiples of 8; use --device cpu",
                                      inputs);
}

static bool allocate_weights(Device *device, st_matrix *matrix, st_error *error) {
    return allocate(device, &matrix->weights, size_t{matrix->features} * matrix->inputs, error);
}

static bool fill_codes(Device *device, st_matrix *matrix, const st_matrix_spec *spec,
                       st_error *error) {
    if (!codes_create(device, &matrix->codes, spec->parts, spec->part_count, error))
        return false;
    const uint32_t *order = spec->parts[0].column_inputs;
    if (spec->embedding) { // A table's rows are read as they are.
        if (order)
            return st_fail(error,
                           "CUDA workers cannot read an embedding whose columns are reordered");
        if (!allocate_weights(device, matrix, error))
            return false;
        expand_codes(device, matrix->weights, matrix->codes);
        codes_free(device, &matrix->codes);
    } else if (order) {
        if (!allocate(device, &matrix->column_inputs, matrix->inputs, error))
            return false;
        device->kernels->upload(device, matrix->column_inputs, order,
                                matrix->inputs * sizeof *order);
    }
    // Rows times their gains must not overflow fp16, so the largest gain is brought below 1.
    bool narrow = matrix->normed && device->dtype == ST_DTYPE_FP16;
    matrix->gain_scale = narrow ? folding_scale(spec->norm) / 32 : 1;
    ScratchNeeds &needs = device->needs;
    bool in_fp8 = !order && takes_fp8_rows(device, matrix->codes);
    if (in_fp8 || order)
        needs.staged_width = ST_MAX(needs.staged_width, ST_ROUND_UP(matrix->inputs, 32));
    if (!in_fp8 && matrix->codes.data)
        needs.expanded_weights =
            ST_MAX(needs.expanded_weights, size_t{matrix->features} * matrix->inputs);
    return meet_scratch_needs(device, error);
}

static bool fill(Device *device, st_matrix *matrix, const st_matrix_spec *spec, st_error *error) {
    if (!check_width(matrix->inputs,
                     error)) // Every width but the vocabulary is some matrix's input.
        return false;
    bool quantized = spec->part_count > 0 && spec->parts[0].format != ST_WEIGHT_PLAIN;
    if (spec->biases[0].rows &&
        !(matrix->bias = upload_vectors(device, spec->biases, spec->part_count, error)))
        return false;
    bool fold = matrix->normed && spec->part_count > 0 && !spec->embedding && !spec->viewed &&
                !matrix->centered && !spec->norm_bias.rows && !quantized;
    float scale = fold && device->dtype == ST_DTYPE_FP16 ? folding_scale(spec->norm) : 1;
    matrix->unscale = 1 / scale;
    if (matrix->normed && !(matrix->gain = upload_vectors(device, &spec->norm, 1, error, scale)))
        return false;
    if (spec->norm_bias.rows &&
        !(matrix->norm_bias = upload_vectors(device, &spec->norm_bias, 1, error)))
        return false;
    const st_tensor head_gains[] = {spec->query_norm, spec->key_norm, spec->value_norm};
    matrix->norms_values = spec->value_norm.rows > 0;
    ST_ASSERT(spec->query_norm.rows || !matrix->norms_values);
    if (spec->query_norm.rows &&
        !(matrix->head_gains = upload_vectors(device, head_gains, 3, error)))
        return false;
    if (quantized)
        return fill_codes(device, matrix, spec, error);
    if (!allocate_weights(device, matrix, error))
        return false;
    uint16_t *to = matrix->weights;
    for (const st_weight *part = spec->parts; part < spec->parts + spec->part_count; part++) {
        if (!upload_part(device, to, part->source, fold ? matrix->gain : nullptr, error))
            return false;
        to += size_t{part->rows} * part->columns;
    }
    if (fold) {
        device->kernels->free(device, matrix->gain);
        matrix->gain = nullptr;
    }
    return device->kernels->finish(device, error);
}

st_matrix *matrix_create(st_device *device, const st_matrix_spec *spec, st_error *error) {
    auto *matrix = new st_matrix();
    matrix->inputs = spec->part_count ? spec->parts[0].columns : spec->norm.columns;
    for (uint32_t i = 0; i < spec->part_count; i++)
        matrix->features += spec->parts[i].rows;
    matrix->normed = spec->norm.rows > 0;
    matrix->centered = spec->norm_centered;
    matrix->only_reader = spec->only_reader;
    matrix->follows_projection = spec->follows_projection;
    matrix->epsilon = spec->norm_epsilon;
    if (fill(cuda_device(device), matrix, spec, error))
        return matrix;
    matrix_free(device, matrix);
    return nullptr;
}

void matrix_free(st_device *device, st_matrix *matrix) {
    if (!matrix)
        return;
    device->kernels->free(device, matrix->weights);
    codes_free(cuda_device(device), &matrix->codes);
    device->kernels->free(device, matrix->column_inputs);
    for (float *vector : {matrix->bias, matrix->gain, matrix->norm_bias, matrix->head_gains})
        device->kernels->free(device, vector);
    delete matrix;
}

} // namespace st
