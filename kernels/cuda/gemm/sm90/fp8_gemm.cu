/* A product of FP8 codes and FP8 rows, on the FP8 tensor cores. Both stay in shared memory.
 *
 * There are no registers for a second set of sums. So where the codes have a scale for each block,
 * the sums are kept in units of the current block's scale, and are converted between blocks. */
#include "kernels/cuda/gemm/sm90/coded_tile.cuh"

namespace st::sm90 {
namespace {

using namespace coded;

constexpr int THREADS = CONSUMERS + 2 * WARP, TILE_ROWS = 128;

__host__ __device__ constexpr Layout layout_for(uint32_t width) {
    return Layout(width * BOX_ROW_BYTES, width == 128 ? 3 : 4, 0);
}

/* They lie after the stages of every layout, and after the partial sums. */
constexpr int ROW_FACTORS_AT = RING_BYTES - TILE_ROWS * sizeof(float);

/* A warpgroup's scales. Each lane holds one of the next 32. */
struct BlockScales {
    const float *row; /* null if each feature has one scale */
    uint32_t steps;
    float held, current;

    __device__ void fetch(uint32_t step) {
        float scale = row[min(step + lane_index(), steps - 1)];
        held = fabsf(scale) < 0x1p-60F ? 0x1p-60F : scale;
    }

    /* What the sums are multiplied by before `step`. */
    __device__ float advance(uint32_t step) {
        float before = current;
        current = warp_read(held, step % WARP);
        if (step % WARP == WARP - 1)
            fetch(step + 1);
        return __fdividef(before, current);
    }
};

template <int WIDTH>
__device__ void consume(const Problem &p, const Share &share, RowTile tile, const float *row_scales,
                        Shared &shared) {
    constexpr Layout LAYOUT = layout_for(WIDTH);
    static_assert(LAYOUT.scales(0) <= ROW_FACTORS_AT);
    int half = warp_index() / 4;
    BlockScales blocks = {p.codes.block_scales, share.steps, 0, 0};
    if (blocks.row) {
        blocks.row +=
            first_feature(p, share, tile, half) / 128 * p.codes.block_stride + share.first_step;
        blocks.fetch(0);
    }
    auto *row_factors = reinterpret_cast<float *>(shared.memory + ROW_FACTORS_AT);
    float2 factors = blocks.row ? float2{} : load_factors(p, share, tile);
    uint32_t source = p.groups.source(tile, threadIdx.x);
    wait_for_earlier_kernels();
    if (threadIdx.x < WIDTH)
        row_factors[threadIdx.x] = row_scales[source];
    float sums[WIDTH / 2] = {};
    RingPlace at, in_at;
    for (uint32_t step = 0; step < share.steps; step++) {
        if (blocks.row) {
            float change = blocks.advance(step);
#pragma unroll
            for (float &sum : sums)
                sum *= change;
        }
        pin(sums);
        Operand codes(shared.memory + at.stage * CODE_BYTES + half * HALF * STEP_BYTES);
        Operand in(shared.memory + LAYOUT.in(in_at.stage));
        shared.codes.full[at.stage].wait(at.lap);
        shared.in.full[in_at.stage].wait(in_at.lap);
        if (p.groups.sources)
            fence_async();
        begin_products();
        multiply_fp8_boxes(sums, codes, in, true);
        commit_products();
        wait_for_products<0>();
        pin(sums);
        shared.codes.empty[at.stage].arrive_warp();
        shared.in.empty[in_at.stage].arrive_warp();
        at.advance(LAYOUT.code_stages);
        in_at.advance(LAYOUT.in_stages);
    }
    store_partials(sums, blocks.row ? float2{blocks.current, blocks.current} : factors, row_factors,
                   shared);
}

template <st_dtype TYPE>
__global__ __launch_bounds__(THREADS, 2) void fp8_kernel(const __grid_constant__ Problem p,
                                                         const float *row_scales) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    RowTile tile = begin_tile(p, shared);
    if (tile.rows == 0)
        return;
    Share share(p.epilogue, p.epilogue.kind == Epilogue::GATED, STEP_BYTES);
    uint32_t rows = max(tile.rows, p.box_rows), width = rows > 64 ? 128 : rows > 32 ? 64 : 32;
    if (warp_index() < CONSUMERS / WARP) {
        if (width == 128)
            consume<128>(p, share, tile, row_scales, shared);
        else if (width == 64)
            consume<64>(p, share, tile, row_scales, shared);
        else
            consume<32>(p, share, tile, row_scales, shared);
        TileFinisher<TYPE, TILE_ROWS>(epilogue_for(p.epilogue, tile), share, tile).run(shared);
    } else {
        produce<TILE_ROWS>(p, share, {share.first_step, share.steps, 1}, tile, layout_for(width),
                           shared);
    }
    end_tile(share);
}

} // namespace

void fp8_gemm(Device *device, const Epilogue &epilogue, Fp8Rows in, const Codes &codes,
              uint32_t rows, const RowGroups &groups) {
    Problem problem = {};
    dim3 grid = plan(device, &problem, epilogue, codes, rows, groups, 2048);
    set_rows(device, &problem, in.codes, codes.row_bytes,
             groups.tiles ? 32 : ST_MIN(groups.tile_rows, rows > 64 ? TILE_ROWS : 64));
    launch(device, {"sm90 fp8_gemm", grid, THREADS, sizeof(Shared), grid.x},
           ST_KERNEL_FOR(device, fp8_kernel), problem, in.scales);
}

} // namespace st::sm90
