/* A projection of few rows, whose time is that of reading its weights once.
 *
 * The weights are wgmma's 64-row operand and the batch is its narrow one. A block streams 128
 * features; where that gives too few blocks, a cluster divides the inputs and adds its parts in a
 * fixed order. A block takes half of a multiprocessor, so that the next kernel can start fetching
 * weights while this one drains, and memory never idles between them. */
#include "kernels/cuda/gemm/sm90/few_row_finish.cuh"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/runtime/launch.cuh"

#include "kernels/cuda/sm90/wgmma.cuh"

namespace st::sm90 {
namespace {

using namespace few_row;

constexpr int THREADS = CONSUMERS + WARP, RING_BYTES = 112 << 10;
constexpr int LEAD = 4; /* how many steps before its last load a block starts the next kernel */
/* A router has too few features to fill the card. So the kernels for LOGITS divide its rows too. */
constexpr uint32_t NARROW_FEATURES = 5 * FEATURES, NARROW_ROWS = 32;

/* The rows come from L2 and the weights from memory, so the weights get the longer ring. */
template <int ROWS> struct Shared {
    using Weights = char[2][HALF * BOX_ROW_BYTES];
    using In = char[ROWS * BOX_ROW_BYTES];
    static constexpr uint32_t STAGES = ROWS <= 32 ? 6 : ROWS <= 64 ? 5 : 4;
    static constexpr uint32_t IN_STAGES =
        ST_MIN(STAGES, (RING_BYTES - STAGES * sizeof(Weights)) / sizeof(In));
    union {
        struct {
            Weights weights[STAGES];
            In in[IN_STAGES];
        } rings;
        PartialRow partials[ROWS];
    };
    Barrier full[STAGES], empty[STAGES];
};

struct Problem {
    CUtensorMap weights, in;
    Epilogue epilogue;
    uint32_t rows;
};

/* A step's rows and weights land on one barrier. Both rings move on when a step has been used. */
template <int ROWS>
__device__ void produce(const Problem &p, const Share &share, Shared<ROWS> &shared) {
    constexpr uint32_t STAGES = Shared<ROWS>::STAGES, IN_STAGES = Shared<ROWS>::IN_STAGES;
    auto load_weights = [&](uint32_t step) {
        Barrier &full = shared.full[step % STAGES];
        full.arrive_expecting(sizeof shared.rings.weights[0] + sizeof shared.rings.in[0]);
        for (int half = 0; half < 2; half++)
            load_box_once(shared.rings.weights[step % STAGES][half], full, p.weights,
                          share.column(step), share.features[half]);
    };
    for (uint32_t step = 0; step < min(STAGES, share.steps); step++)
        load_weights(step);

    if (p.epilogue.overlaps)
        start_next_kernel();
    else
        wait_for_earlier_kernels();

    constexpr uint32_t BEFORE_END = 1 + LEAD + STAGES - IN_STAGES;
    for (uint32_t step = 0; step < share.steps; step++) {
        uint32_t used = step - IN_STAGES; // from the second lap on, the step whose places are taken
        if (step >= IN_STAGES)
            shared.empty[used % STAGES].wait(used / STAGES);
        load_box(shared.rings.in[step % IN_STAGES], shared.full[step % STAGES], p.in,
                 share.column(step), blockIdx.z * ROWS);
        if (step >= IN_STAGES && used + STAGES < share.steps)
            load_weights(used + STAGES);
        if (step + min(BEFORE_END, share.steps) == share.steps)
            start_next_kernel();
    }
}

/* Leaves the block's sums, and its part of each row's sum of squares, in place of the rings. */
template <st_dtype TYPE, int ROWS>
__device__ void consume(const Problem &p, const Share &share, Shared<ROWS> &shared, bool scaled) {
    constexpr int PIECES = ROWS * BOX_ROW_BYTES / 16, EACH = ST_CEIL_DIV(PIECES, CONSUMERS);
    int warp = warp_index(), lane = lane_index();
    float sums[ROWS / 2] = {}, squares[EACH] = {};
    RingPlace at, in_at;
    for (uint32_t step = 0; step < share.steps; step++) {
        char *in = shared.rings.in[in_at.stage];
        shared.full[at.stage].wait(at.lap);
        begin_products();
        multiply_boxes<TYPE>(sums, Operand(shared.rings.weights[at.stage][warp / 4]), Operand(in),
                             true);
        commit_products();
        if (scaled && warp * WARP < PIECES) {
#pragma unroll
            for (int i = 0; i < EACH; i++)
                squares[i] = add_squares<TYPE>(
                    squares[i], reinterpret_cast<uint4 *>(in)[i * CONSUMERS + threadIdx.x]);
        }
        wait_for_products<0>();
        shared.empty[at.stage].arrive_warp();
        at.advance(shared.STAGES);
        in_at.advance(shared.IN_STAGES);
    }
    pin(sums);
    sync_threads(1, CONSUMERS);

    PartialRow *partials = shared.partials;
#pragma unroll
    for (int i = 0; i < ROWS / 2; i++)
        partials[i / 4 * 8 + lane % 4 * 2 + i % 2][warp * 16 + i / 2 % 2 * 8 + lane / 4] = sums[i];
#pragma unroll
    for (int i = 0; i < EACH && scaled; i++) {
        float row_squares = warp_sum<8>(squares[i]);
        if (lane % 8 == 0 && warp * WARP < PIECES)
            partials[(i * CONSUMERS + threadIdx.x) / 8][SQUARES] = row_squares;
    }
}

/* The kernels for LOGITS serve ACTIVATED too. */
template <st_dtype TYPE, Epilogue::Kind KIND, int ROWS>
__global__ __launch_bounds__(THREADS, 2) void few_row_kernel(const __grid_constant__ Problem p) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<ROWS> *>(memory);
    Share share(p.epilogue, KIND == Epilogue::GATED);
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
        if (!p.epilogue.overlaps)
            wait_for_earlier_kernels();
        const uint32_t top = KIND == Epilogue::LOGITS ? blockIdx.z * ROWS : 0;
        Finisher<TYPE, KIND, ROWS> finisher(p.epilogue, share, min(p.rows, top + ROWS), top);
        consume<TYPE>(p, share, shared, KIND != Epilogue::ADD && p.epilogue.scaled);
        share.splits > 1 ? sync_cluster() : sync_threads(1, CONSUMERS);
        finisher.run(shared.partials);
    } else {
        if (lane_index() == 0)
            produce(p, share, shared);
        __syncwarp();
        if (share.splits > 1)
            meet_cluster();
    }
    if (share.splits > 1)
        meet_cluster(); // The others may still be reading this block's sums.
    if (p.epilogue.overlaps)
        wait_for_earlier_kernels(); // The next kernel relies on it.
}

template <Epilogue::Kind KIND, int ROWS>
void launch_for(Device *device, const Epilogue &epilogue, const uint16_t *in,
                const uint16_t *weights, uint32_t rows) {
    uint32_t inputs = epilogue.inputs, steps = ST_CEIL_DIV(inputs, BOX_COLUMNS);
    uint32_t tiles = KIND == Epilogue::GATED ? ST_CEIL_DIV(epilogue.width, HALF)
                                             : ST_CEIL_DIV(epilogue.features, FEATURES);
    // More blocks draw memory more evenly, but leave the next kernel fewer places to start in.
    // Each also costs an exchange of sums, which grows with the rows and must be worth its steps.
    uint32_t down = ST_CEIL_DIV(rows, ROWS);
    uint32_t splits =
        ST_MIN(device->multiprocessors * 3 / 2 / (tiles * down), steps / ST_MAX(ROWS / 8, 4));
    splits = ST_MIN(ST_MAX(splits, 1), MAX_SPLITS);
    Problem problem = {tensor_map(device, weights, inputs, {{epilogue.features, inputs, HALF}}),
                       tensor_map(device, in, inputs, {{rows, inputs, ROWS}}), epilogue, rows};
    launch(device,
           {"sm90 few_row_gemm", dim3(splits, tiles, down), THREADS, sizeof(Shared<ROWS>), splits},
           ST_KERNEL_FOR(device, few_row_kernel, KIND, ROWS), problem);
}

template <Epilogue::Kind KIND> auto launcher_for(uint32_t rows) {
    return rows <= 8    ? launch_for<KIND, 8>
           : rows <= 16 ? launch_for<KIND, 16>
           : rows <= 32 ? launch_for<KIND, 32>
           : rows <= 64 ? launch_for<KIND, 64>
                        : launch_for<KIND, 128>;
}

} // namespace

void few_row_gemm(st_step *step, const Epilogue &epilogue, const uint16_t *in,
                  const uint16_t *weights, uint32_t rows) {
    Epilogue::Kind kind = epilogue.kind;
    uint32_t tile_rows = epilogue.features <= NARROW_FEATURES ? ST_MIN(rows, NARROW_ROWS) : rows;
    auto launcher = kind == Epilogue::QKV     ? launcher_for<Epilogue::QKV>(rows)
                    : kind == Epilogue::ADD   ? launcher_for<Epilogue::ADD>(rows)
                    : kind == Epilogue::GATED ? launcher_for<Epilogue::GATED>(rows)
                                              : launcher_for<Epilogue::LOGITS>(tile_rows);
    launcher(step->device, epilogue, in, weights, rows);
}

} // namespace st::sm90
