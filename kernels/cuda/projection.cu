/* Chooses a projection's path: one fused sm90 kernel, or cuBLASLt and an epilogue kernel. */
#include "kernels/cuda/projection.h"

#include "kernels/cuda/blas.h"
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sm90/gemm.h"
#include "kernels/cuda/warp.cuh"

namespace st {

constexpr int THREADS = 512; /* for one row */
constexpr int BATCH = 4;

template <st_dtype TYPE>
static __device__ float row_norm_factor(const uint16_t *row, uint32_t width, float epsilon) {
    __shared__ float warp_squares[THREADS / WARP];
    float squares = 0;
    for (uint32_t i = threadIdx.x; i < width / 8; i += THREADS)
        squares = add_squares<TYPE>(squares, reinterpret_cast<const uint4 *>(row)[i]);
    squares = warp_sum(squares);
    if (lane_index() == 0)
        warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = warp_sum<THREADS / WARP>(warp_squares[threadIdx.x % (THREADS / WARP)]);
    return norm_factor(squares, width, epsilon);
}

template <st_dtype TYPE>
static __global__ __launch_bounds__(THREADS) void normalize_rows(uint16_t *out, const uint16_t *x,
                                                                 st_matrix matrix) {
    start_next_kernel();
    wait_for_earlier_kernels();
    size_t row = size_t{blockIdx.x} * matrix.inputs;
    float factor = row_norm_factor<TYPE>(x + row, matrix.inputs, matrix.epsilon);
    for (uint32_t i = threadIdx.x * 4; i < matrix.inputs; i += THREADS * 4) {
        float4 value = load4<TYPE>(x + row + i) * factor;
        store4<TYPE>(out + row + i, matrix.gain ? value * load4(matrix.gain + i) : value);
    }
}

/* For QKV and GATED. A thread loads BATCH pairs before it stores any, to keep memory busy. */
template <st_dtype TYPE>
static __global__ __launch_bounds__(THREADS) void finish_rows(Epilogue epilogue,
                                                              const uint16_t *products,
                                                              const uint16_t *x) {
    start_next_kernel();
    wait_for_earlier_kernels();
    uint32_t row = blockIdx.x, pairs = epilogue.features / 2;
    uint32_t half = epilogue.kind == Epilogue::QKV ? epilogue.cache.head_dim / 2 : pairs;
    uint32_t first = (blockIdx.y * BATCH * THREADS + threadIdx.x) * 4;
    products += size_t{row} * epilogue.features;
    uint2 low[BATCH], high[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        uint32_t pair = first + i * THREADS * 4;
        if (pair < pairs) {
            low[i] = *reinterpret_cast<const uint2 *>(products + pair / half * half + pair);
            high[i] = *reinterpret_cast<const uint2 *>(products + pair / half * half + pair + half);
        }
    }
    float factor = epilogue.scaled ? row_norm_factor<TYPE>(x + size_t{row} * epilogue.inputs,
                                                           epilogue.inputs, epilogue.epsilon)
                                   : 1.0F;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        uint32_t pair = first + i * THREADS * 4;
        if (pair >= pairs)
            break;
        uint32_t feature = pair / half * half + pair;
        float4 a = with_bias(epilogue, unpack4<TYPE>(low[i]) * factor, feature);
        float4 b = with_bias(epilogue, unpack4<TYPE>(high[i]) * factor, feature + half);
        if (epilogue.kind == Epilogue::QKV)
            finish_qkv<TYPE>(epilogue, row, pair / half, pair % half, a, b);
        else
            finish_gated<TYPE>(epilogue, row, pair, a, b);
    }
}

/* For ADD and LOGITS, whose products cuBLASLt has put in place. */
template <st_dtype TYPE> static __global__ void add_bias(Epilogue epilogue) {
    wait_for_earlier_kernels();
    if (epilogue.kind == Epilogue::ADD) {
        for (uint32_t i = threadIdx.x * 4; i < epilogue.width; i += THREADS * 4)
            finish_add<TYPE, 1>(epilogue, blockIdx.x, i, 0, {load4(epilogue.bias + i)});
        return;
    }
    float *logits = static_cast<float *>(epilogue.out) + size_t{blockIdx.x} * epilogue.width;
    for (uint32_t i = threadIdx.x; i < epilogue.width; i += THREADS)
        logits[i] += epilogue.bias[i];
}

static void project(st_step *step, Epilogue epilogue, const void *input, const st_matrix *matrix,
                    uint32_t rows) {
    if (rows == 0)
        return;
    Device *device = step->device;
    auto *in = static_cast<const uint16_t *>(input);
    epilogue.features = matrix->features;
    epilogue.inputs = matrix->inputs;
    epilogue.bias = matrix->bias;
    epilogue.epsilon = matrix->epsilon;
    sm90::Gemm *fused = device->sm90 ? sm90::choose_gemm(device, epilogue, rows) : nullptr;
    bool in_place = epilogue.kind == Epilogue::ADD || epilogue.kind == Epilogue::LOGITS;

    epilogue.scaled = matrix->normed && !matrix->gain && (fused || !in_place);
    if (matrix->normed && !epilogue.scaled) {
        launch(device, {"normalize_rows", rows, THREADS}, ST_KERNEL_FOR(device, normalize_rows),
               step->normed, in, *matrix);
        in = step->normed;
    }
    if (fused) {
        fused(step, epilogue, in, matrix->weights, rows);
    } else if (in_place) {
        blas_multiply(device, epilogue.kind == Epilogue::ADD ? Product::ADD : Product::STORE_FP32,
                      epilogue.out, in, matrix, rows);
        if (matrix->bias)
            launch(device, {"add_bias", rows, THREADS}, ST_KERNEL_FOR(device, add_bias), epilogue);
    } else {
        blas_multiply(device, Product::STORE, step->products, in, matrix, rows);
        dim3 grid(rows, ST_CEIL_DIV(matrix->features, THREADS * BATCH * 8));
        launch(device, {"finish_rows", grid, THREADS}, ST_KERNEL_FOR(device, finish_rows), epilogue,
               step->products, in);
    }
}

static Epilogue epilogue_into(Epilogue::Kind kind, void *out, uint32_t width) {
    Epilogue epilogue = {};
    epilogue.kind = kind;
    epilogue.out = out;
    epilogue.width = width;
    return epilogue;
}

void project_qkv(st_step *step, void *queries, const st_kv_cache *cache, uint32_t layer,
                 const void *x, const st_matrix *qkv) {
    Epilogue epilogue = epilogue_into(Epilogue::QKV, queries, step->spec.heads * cache->head_dim);
    epilogue.rows = step->batch.rows;
    epilogue.rotations = step->rotations;
    epilogue.cache = *cache;
    epilogue.layer = layer;
    epilogue.heads = step->spec.heads;
    project(step, epilogue, x, qkv, step->batch.shape.rows);
}

void project_add(st_step *step, void *x, const void *in, const st_matrix *matrix, uint32_t rows) {
    project(step, epilogue_into(Epilogue::ADD, x, matrix->features), in, matrix, rows);
}

void project_gated(st_step *step, void *out, const void *x, const st_matrix *gate_up,
                   uint32_t rows) {
    project(step, epilogue_into(Epilogue::GATED, out, gate_up->features / 2), x, gate_up, rows);
}

void project_logits(st_step *step, float *logits, const void *x, const st_matrix *head,
                    uint32_t rows) {
    project(step, epilogue_into(Epilogue::LOGITS, logits, head->features), x, head, rows);
}

} // namespace st
