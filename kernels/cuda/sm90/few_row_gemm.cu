/* A projection of few rows, whose time is that of reading its weights once.
 *
 * The weights are wgmma's 64-row operand and the batch is its narrow one. A block streams 128
 * features; where that gives too few blocks, a cluster divides the inputs and adds its parts in a
 * fixed order. A block takes half of a multiprocessor, so that the next kernel can start fetching
 * weights while this one drains, and memory never idles between them. */
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sm90/gemm.h"

#include "kernels/cuda/sm90/wgmma.cuh"

namespace st::sm90 {
namespace {

constexpr int HALF = 64, FEATURES = 2 * HALF; /* a warpgroup's, and a block's */
constexpr int CONSUMERS = 2 * WARPGROUP, THREADS = CONSUMERS + WARP;
constexpr int RING_BYTES = 110 << 10, MAX_SPLITS = 8;
constexpr int LEAD = 4; /* how many steps before its last load a block starts the next kernel */
constexpr int SQUARES = FEATURES; /* where a row of partial sums has its sum of squares */

template <int ROWS> struct Stage {
    char weights[2][HALF * BOX_ROW_BYTES], in[ROWS * BOX_ROW_BYTES];
};

using PartialRow = float[FEATURES + 4]; /* the padding spreads a column over the banks */

template <int ROWS> struct Shared {
    static constexpr uint32_t STAGES = RING_BYTES / sizeof(Stage<ROWS>);
    union {
        Stage<ROWS> stages[STAGES];
        PartialRow partials[ROWS];
    };
    Barrier full[STAGES], empty[STAGES];
};

struct Problem {
    CUtensorMap weights, in;
    Epilogue epilogue;
    uint32_t rows, splits;
};

/* A block's share: its two halves' first features, and its steps of 64 inputs. */
struct Share {
    uint32_t tile, split, features[2], first_step, steps;

    __device__ explicit Share(const Problem &p) : tile(blockIdx.y), split(blockIdx.x) {
        bool gated = p.epilogue.kind == Epilogue::GATED;
        features[0] = tile * (gated ? HALF : FEATURES);
        features[1] = features[0] + (gated ? p.epilogue.width : HALF);
        uint32_t all = ST_CEIL_DIV(p.epilogue.inputs, BOX_COLUMNS);
        first_step = all * split / p.splits;
        steps = all * (split + 1) / p.splits - first_step;
    }

    __device__ int column(uint32_t step) const {
        return (first_step + step) * BOX_COLUMNS;
    }
};

template <int ROWS>
__device__ void produce(const Problem &p, const Share &share, Shared<ROWS> &shared) {
    auto load_weights = [&](uint32_t stage, uint32_t step) {
        shared.full[stage].arrive_expecting(sizeof(Stage<ROWS>));
        for (int half = 0; half < 2; half++)
            load_box_once(shared.stages[stage].weights[half], shared.full[stage], p.weights,
                          share.column(step), share.features[half]);
    };
    uint32_t early = min(shared.STAGES, share.steps);
    for (uint32_t step = 0; step < early; step++)
        load_weights(step, step);

    wait_for_earlier_kernels();

    RingPlace at;
    for (uint32_t step = 0; step < share.steps; step++, at.advance(shared.STAGES)) {
        if (step >= early) {
            shared.empty[at.stage].wait(at.lap - 1);
            load_weights(at.stage, step);
        }
        load_box(shared.stages[at.stage].in, shared.full[at.stage], p.in, share.column(step), 0);
        if (static_cast<int>(step) == max(static_cast<int>(share.steps) - 1 - LEAD, 0))
            start_next_kernel();
    }
}

/* Leaves the block's sums, and its part of each row's sum of squares, in place of the stages. */
template <st_dtype TYPE, int ROWS>
__device__ void consume(const Problem &p, const Share &share, Shared<ROWS> &shared) {
    constexpr int PIECES = ROWS * BOX_ROW_BYTES / 16, EACH = ST_CEIL_DIV(PIECES, CONSUMERS);
    int warp = warp_index(), lane = lane_index();
    float sums[ROWS / 2] = {}, squares[EACH] = {};
    RingPlace at;
    for (uint32_t step = 0; step < share.steps; step++, at.advance(shared.STAGES)) {
        Stage<ROWS> &stage = shared.stages[at.stage];
        shared.full[at.stage].wait(at.lap);
        begin_products();
        multiply_boxes<TYPE>(sums, Operand(stage.weights[warp / 4]), Operand(stage.in), true);
        commit_products();
        if (p.epilogue.scaled && warp * WARP < PIECES) {
#pragma unroll
            for (int i = 0; i < EACH; i++)
                squares[i] = add_squares<TYPE>(
                    squares[i], reinterpret_cast<uint4 *>(stage.in)[i * CONSUMERS + threadIdx.x]);
        }
        wait_for_products<0>();
        shared.empty[at.stage].arrive_warp();
    }
    pin(sums);
    sync_threads(1, CONSUMERS);

    PartialRow *partials = shared.partials;
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
        partials[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + i / 2 % 2 * 8 + lane / 4] = sums[i];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float row_squares = warp_sum<8>(squares[i]);
        if (lane % 8 == 0 && warp * WARP < PIECES)
            partials[(i * CONSUMERS + threadIdx.x) / 8][SQUARES] = row_squares;
    }
}

/* Sixteen threads finish a row, and the rows are dealt out among the cluster's blocks. */
template <st_dtype TYPE>
__device__ void finish(const Problem &p, const Share &share, const PartialRow *partials) {
    const Epilogue &epilogue = p.epilogue;
    bool narrow_heads = epilogue.kind == Epilogue::QKV && epilogue.cache.head_dim == HALF;
    uint32_t apart = narrow_heads ? HALF / 2 : HALF, pair = threadIdx.x % 16 * 4;
    uint32_t dim = pair & (apart - 1), column = 2 * pair - dim;
    for (uint32_t row = threadIdx.x / 16 * p.splits + share.split; row < p.rows;
         row += THREADS / 16 * p.splits) {
        float4 low = {}, high = {};
        float squares = 0;
#pragma unroll 4
        for (uint32_t split = 0; split < p.splits; split++) {
            const float *part = p.splits > 1 ? in_block(partials[row], split) : partials[row];
            low = low + load4(part + column);
            high = high + load4(part + column + apart);
            squares += part[SQUARES];
        }
        float factor = epilogue.scaled ? norm_factor(squares, epilogue.inputs, epilogue.epsilon) *
                                             epilogue.unscale
                                       : 1;
        uint32_t feature = share.features[0] + column;
        low = with_bias(epilogue, low * factor, feature);
        high = with_bias(epilogue, high * factor,
                         narrow_heads ? feature + apart : share.features[1] + column);
        if (epilogue.kind != Epilogue::QKV && feature >= epilogue.width)
            continue;
        if (epilogue.kind == Epilogue::QKV) {
            finish_qkv<TYPE>(epilogue, row, narrow_heads ? feature / HALF : share.tile, dim, low,
                             high);
        } else if (epilogue.kind == Epilogue::ADD && feature + HALF < epilogue.width) {
            finish_add<TYPE, 2>(epilogue, row, feature, HALF, {low, high});
        } else if (epilogue.kind == Epilogue::ADD) {
            finish_add<TYPE, 1>(epilogue, row, feature, HALF, {low});
        } else if (epilogue.kind == Epilogue::GATED) {
            finish_gated<TYPE>(epilogue, row, feature, low, high);
        } else if (epilogue.kind == Epilogue::ACTIVATED) {
            finish_activated<TYPE>(epilogue, row, feature, low);
            finish_activated<TYPE>(epilogue, row, feature + HALF, high);
        } else {
            finish_logits(epilogue, row, feature, low);
            finish_logits(epilogue, row, feature + HALF, high);
        }
    }
}

template <st_dtype TYPE, int ROWS>
__global__ __launch_bounds__(THREADS, 2) void few_row_kernel(const __grid_constant__ Problem p) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<ROWS> *>(memory);
    Share share(p);
    if (threadIdx.x == CONSUMERS) {
        prefetch_map(p.weights);
        prefetch_map(p.in);
        for (uint32_t stage = 0; stage < shared.STAGES; stage++) {
            shared.full[stage].init(1);
            shared.empty[stage].init(CONSUMERS / WARP);
        }
        publish_barriers();
    }
    __syncthreads();
    if (warp_index() < CONSUMERS / WARP) {
        wait_for_earlier_kernels();
        consume<TYPE>(p, share, shared);
    } else {
        if (lane_index() == 0)
            produce(p, share, shared);
        __syncwarp();
        wait_for_earlier_kernels();
    }
    p.splits > 1 ? sync_cluster() : __syncthreads();
    finish<TYPE>(p, share, shared.partials);
    if (p.splits > 1)
        meet_cluster(); // The others may still be reading this block's sums.
}

template <int ROWS>
void launch_for(Device *device, const Epilogue &epilogue, const uint16_t *in,
                const uint16_t *weights, uint32_t rows) {
    uint32_t inputs = epilogue.inputs, steps = ST_CEIL_DIV(inputs, BOX_COLUMNS);
    uint32_t tiles = epilogue.kind == Epilogue::GATED ? ST_CEIL_DIV(epilogue.width, HALF)
                                                      : ST_CEIL_DIV(epilogue.features, FEATURES);
    // More blocks draw memory more evenly, but leave the next kernel fewer places to start in.
    uint32_t splits = ST_MIN(device->multiprocessors * 3 / 2 / tiles, steps / 4);
    splits = ST_MIN(ST_MAX(splits, 1), MAX_SPLITS);
    Problem problem = {tensor_map(device, weights, inputs, {{epilogue.features, inputs, HALF}}),
                       tensor_map(device, in, inputs, {{rows, inputs, ROWS}}), epilogue, rows,
                       splits};
    launch(device,
           {"sm90 few_row_gemm", dim3(splits, tiles), THREADS, sizeof(Shared<ROWS>), splits},
           ST_KERNEL_FOR(device, few_row_kernel, ROWS), problem);
}

} // namespace

void few_row_gemm(st_step *step, const Epilogue &epilogue, const uint16_t *in,
                  const uint16_t *weights, uint32_t rows) {
    (rows <= 8    ? launch_for<8>
     : rows <= 16 ? launch_for<16>
     : rows <= 32 ? launch_for<32>
     : rows <= 64 ? launch_for<64>
                  : launch_for<128>)(step->device, epilogue, in, weights, rows);
}

} // namespace st::sm90
