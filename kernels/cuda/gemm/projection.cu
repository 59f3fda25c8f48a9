/* Chooses a projection's path: one fused sm90 kernel, or a plain product and an epilogue kernel. */
#include "kernels/cuda/gemm/projection.h"

#include <utility>

#include "kernels/cuda/gemm/blas.h"
#include "kernels/cuda/gemm/coded_gemm.h"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/gemm/unfused.h"
#include "kernels/cuda/gemm/wide_heads.h"

namespace st {

/* `multiply(product, out)` makes the products, and a kernel of its own finishes them. */
template <typename Multiply>
static void run_unfused(st_step *step, const Epilogue &epilogue, const uint16_t *in, uint32_t rows,
                        Multiply multiply) {
    Device *device = step->device;
    bool paired = epilogue.kind == Epilogue::QKV || epilogue.kind == Epilogue::GATED;
    if (paired && rows <= UNROUNDED_ROWS) {
        multiply(Product::STORE_FP32, step->products);
        finish_products(device, epilogue, reinterpret_cast<float *>(step->products), in, rows);
    } else if (paired) {
        multiply(Product::STORE, step->products);
        finish_products(device, epilogue, step->products, in, rows);
    } else if (epilogue.kind == Epilogue::ACTIVATED) {
        multiply(Product::STORE, epilogue.out);
        if (epilogue.scaled || epilogue.bias || epilogue.activation != ST_ACTIVATION_NONE)
            finish_products(device, epilogue, static_cast<uint16_t *>(epilogue.out), in, rows);
    } else {
        multiply(epilogue.kind == Epilogue::ADD ? Product::ADD : Product::STORE_FP32, epilogue.out);
        if (epilogue.bias)
            add_bias(device, epilogue, rows);
    }
}

static void run_wide(st_step *step, Epilogue epilogue, const uint16_t *in, const st_matrix *matrix,
                     uint32_t rows) {
    Device *device = step->device;
    sm90::Gemm *fused = device->sm90 ? sm90::choose_gemm(device, epilogue, rows) : nullptr;
    // cuBLASLt stores products in 16 bits, and those of raw rows could overflow fp16.
    bool can_scale = fused || (device->dtype == ST_DTYPE_BF16 && epilogue.kind != Epilogue::ADD &&
                               epilogue.kind != Epilogue::LOGITS);
    epilogue.scaled = matrix->normed && !matrix->gain && can_scale;
    epilogue.overlaps = matrix->follows_projection && epilogue.scaled;
    if (matrix->normed && !epilogue.scaled) {
        normalize_rows(device, step->normed, in, matrix, rows);
        in = step->normed;
    }
    if (fused)
        fused(step, epilogue, in, matrix->weights, rows);
    else
        run_unfused(step, epilogue, in, rows, [&](Product product, void *out) {
            blas_multiply(device, product, out, in, matrix, rows);
        });
}

/* With few rows the time is that of reading the codes, so a kernel expands them in its registers.
 * With many it is that of the tensor cores: FP8 is multiplied as it is, and the other formats are
 * expanded once for all the rows. */
enum class CodedPath { IN_REGISTERS, FP8, FP8_BLAS, EXPANDED };

constexpr uint32_t MOST_UNQUANTIZED_ROWS = 32, MOST_CODED_ROWS = 1024;

static CodedPath choose_path(const st_step *step, Epilogue::Kind kind, const st_matrix *matrix,
                             uint32_t rows) {
    const Device *device = step->device;
    if (kind == Epilogue::LOGITS)
        return CodedPath::IN_REGISTERS;
    if (rows > MOST_UNQUANTIZED_ROWS && !matrix->column_inputs &&
        takes_fp8_rows(device, matrix->codes))
        return rows > sm90::FEW_ROWS && blas_has_fp8(device, matrix) ? CodedPath::FP8_BLAS
                                                                     : CodedPath::FP8;
    // Both bounds are past the rows of few_row_gemm, which would read the expanded weights too
    // early.
    bool many = rows > (device->sm90 ? MOST_CODED_ROWS : 4 * PORTABLE_TILE_ROWS);
    return many && size_t{matrix->features} * matrix->inputs <= step->gemm.expanded_capacity
               ? CodedPath::EXPANDED
               : CodedPath::IN_REGISTERS;
}

/* Whether a gated product, once cuBLASLt has stored it, can become its reader's FP8 rows at once.
 */
static bool can_stage_for_reader(const st_step *step, const st_matrix *gate_up, uint32_t rows) {
    const st_matrix *reader = gate_up->only_reader;
    return reader && !gate_up->bias && !reader->normed && reader->codes.block_scales &&
           choose_path(step, Epilogue::ADD, reader, rows) == CodedPath::FP8_BLAS;
}

/* `gains` are those of a norm that `in` still lacks. */
static void run_in_fp8(st_step *step, const Epilogue &epilogue, const uint16_t *in,
                       const float *gains, const st_matrix *matrix, uint32_t rows, bool with_blas) {
    Device *device = step->device;
    bool by_block = with_blas && matrix->codes.block_scales;
    Fp8Rows quantized = {reinterpret_cast<uint8_t *>(step->gemm.staged), step->gemm.row_scales,
                         by_block ? ST_ROUND_UP(rows, FP8_ROW_MULTIPLE) : rows, by_block};
    if (std::exchange(step->gemm.staged_for, nullptr) != matrix)
        quantize_rows(device, quantized, in, matrix->codes, gains, matrix->epsilon, rows);
    auto multiply = [&](Product product, void *out) {
        blas_multiply_fp8(device, product, out, quantized, matrix);
    };
    if (!with_blas) {
        sm90::fp8_gemm(device, epilogue, quantized, matrix->codes, rows,
                       one_group(rows, sm90::fp8_tile_rows(matrix->codes, rows)));
    } else if (!by_block && sm90::fuses(epilogue) &&
               sm90::many_row_gemm_suits(device, epilogue, rows)) {
        sm90::many_row_fp8_gemm(device, epilogue, quantized, matrix->codes);
    } else if (by_block && can_stage_for_reader(step, matrix, rows)) {
        multiply(Product::STORE, step->products);
        quantize_gated(device, quantized, step->products, epilogue, rows);
        step->gemm.staged_for = matrix->only_reader;
    } else if (quantized.rows == rows) {
        run_unfused(step, epilogue, in, rows, multiply);
    } else { // The output has no room for the padding.
        multiply(Product::STORE, step->products);
        finish_products(device, epilogue, step->products, in, rows);
    }
}

static void run_coded(st_step *step, const Epilogue &epilogue, const uint16_t *in,
                      const st_matrix *matrix, uint32_t rows) {
    Device *device = step->device;
    const float *gains = matrix->normed ? matrix->gain : nullptr;
    auto normalize_first = [&] {
        if (gains) {
            normalize_rows(device, step->normed, in, matrix, rows);
            in = step->normed, gains = nullptr;
        }
    };
    if (matrix->centered || matrix->norm_bias || matrix->column_inputs)
        normalize_first();
    if (matrix->column_inputs) {
        reorder_columns(device, step->gemm.staged, in, matrix, rows);
        in = step->gemm.staged;
    }
    CodedPath path = choose_path(step, epilogue.kind, matrix, rows);
    if (path == CodedPath::FP8 || path == CodedPath::FP8_BLAS)
        return run_in_fp8(step, epilogue, in, gains, matrix, rows, path == CodedPath::FP8_BLAS);
    if (device->sm90 && sm90::coded_gemv(device, epilogue, in, {gains, matrix->gain_scale},
                                         matrix->codes, rows, one_group(rows, rows)))
        return;
    normalize_first();
    if (path == CodedPath::EXPANDED) {
        st_matrix wide = *matrix;
        wide.weights = step->gemm.expanded;
        wide.normed = false;
        expand_codes(device, wide.weights, matrix->codes);
        run_wide(step, epilogue, in, &wide, rows);
    } else if (device->sm90) {
        sm90::coded_gemm(device, epilogue, in, matrix->codes, rows,
                         one_group(rows, sm90::coded_tile_rows(rows)));
    } else {
        run_unfused(step, epilogue, in, rows, [&](Product product, void *out) {
            coded_gemm(device, matrix->codes,
                       {product, out, in, rows, matrix->features, nullptr,
                        one_group(rows, PORTABLE_TILE_ROWS)});
        });
    }
}

static void run(st_step *step, const Epilogue &epilogue, const void *in, const st_matrix *matrix,
                uint32_t rows) {
    if (rows == 0)
        return;
    if (matrix->codes.data)
        run_coded(step, epilogue, static_cast<const uint16_t *>(in), matrix, rows);
    else
        run_wide(step, epilogue, static_cast<const uint16_t *>(in), matrix, rows);
}

static Epilogue epilogue_into(Epilogue::Kind kind, void *out, uint32_t width,
                              const st_matrix *matrix) {
    Epilogue epilogue = {};
    epilogue.kind = kind;
    epilogue.gate = matrix->gate;
    epilogue.out = out;
    epilogue.width = width;
    epilogue.features = matrix->features;
    epilogue.inputs = matrix->inputs;
    epilogue.bias = matrix->bias;
    epilogue.epsilon = matrix->epsilon;
    epilogue.unscale = matrix->unscale;
    return epilogue;
}

/* Whether the kernel that makes the products can finish these heads. */
static bool finishes_heads(const st_step *step, const Epilogue &epilogue, const st_matrix *qkv,
                           uint32_t rows) {
    uint32_t width = epilogue.cache.head_dim;
    // An FP8 head's largest value is found among a power of two of neighbouring threads.
    if (epilogue.rotated_dims < width ||
        (epilogue.cache.dtype == ST_KV_FP8 && (width & (width - 1)) != 0))
        return false;
    CodedPath path = choose_path(step, epilogue.kind, qkv, rows);
    bool has_finisher = step->device->sm90 &&
                        (qkv->codes.data ? path == CodedPath::IN_REGISTERS || path == CodedPath::FP8
                                         : rows <= sm90::HEAD_NORM_ROWS);
    return has_finisher && (qkv->codes.data || qkv->head_gains) ? sm90::fuses(epilogue)
                                                                : !qkv->head_gains;
}

void project_qkv(st_step *step, void *queries, const st_kv_cache *cache,
                 const st_attention_spec *attention, const void *x, const st_matrix *qkv) {
    Epilogue epilogue =
        epilogue_into(Epilogue::QKV, queries, step->spec.heads * cache->head_dim, qkv);
    epilogue.rows = step->lanes[attention->lane].rows;
    epilogue.rotations = step->rotations[attention->rope];
    epilogue.rotated_dims = step->spec.ropes[attention->rope].dims;
    epilogue.cache = *cache;
    epilogue.layer = attention->layer;
    for (st_kv_part part : {ST_KV_KEY, ST_KV_VALUE}) {
        st_kv_scale scale = st_kv_scale_of(attention->kv_scales[part]);
        epilogue.kv_inverse_factors[part] = 1 / scale.factor;
        epilogue.kv_least_exponents[part] = scale.least_exponent;
    }
    epilogue.heads = step->spec.heads;
    uint32_t rows = step->batch.shape.rows;
    epilogue.head_gains = qkv->head_gains;
    if (qkv->norms_values || cache->head_dim > WIDEST_WHOLE_HEAD) {
        project(step, step->products, x, qkv, ST_ACTIVATION_NONE, rows);
        finish_wide_heads(step->device, epilogue, step->products, qkv->norms_values, rows);
    } else if (!finishes_heads(step, epilogue, qkv, rows)) {
        project(step, step->products, x, qkv, ST_ACTIVATION_NONE, rows);
        finish_whole_heads(step->device, epilogue, step->products, qkv->head_gains, rows);
    } else {
        run(step, epilogue, x, qkv, rows);
    }
}

void normalize(st_step *step, void *x, const st_matrix *norm, uint32_t rows) {
    if (rows > 0)
        normalize_rows(step->device, static_cast<uint16_t *>(x), static_cast<uint16_t *>(x), norm,
                       rows);
}

void project(st_step *step, void *out, const void *x, const st_matrix *matrix,
             st_activation activation, uint32_t rows) {
    Epilogue epilogue = epilogue_into(Epilogue::ACTIVATED, out, matrix->features, matrix);
    epilogue.activation = activation;
    run(step, epilogue, x, matrix, rows);
}

void project_add(st_step *step, void *x, const void *in, const st_matrix *matrix, uint32_t rows) {
    run(step, epilogue_into(Epilogue::ADD, x, matrix->features, matrix), in, matrix, rows);
}

void project_gated(st_step *step, void *out, const void *x, const st_matrix *gate_up,
                   uint32_t rows) {
    run(step, epilogue_into(Epilogue::GATED, out, gate_up->features / 2, gate_up), x, gate_up,
        rows);
}

void project_logits(st_step *step, float *logits, const void *x, const st_matrix *head,
                    uint32_t rows) {
    run(step, epilogue_into(Epilogue::LOGITS, logits, head->features, head), x, head, rows);
}

} // namespace st
