/* A product of codes and tiles of at most 32 rows, for experts that have few rows each.
 *
 * Such a tile reads too little to repay a block's start and end. So blocks are persistent, and one
 * ring runs through all of a block's *jobs*, each of which is 128 features of one tile. A warp has
 * eight features of either half, so it finishes them in its registers and meets no other warp. */
#include "kernels/cuda/gemm/sm90/coded_tile.cuh"

namespace st::sm90 {
namespace {

using namespace coded;

constexpr int THREADS = CONSUMERS + 2 * WARP, WARPS = CONSUMERS / WARP;
constexpr int OCTET_BYTES = 8 * BOX_ROW_BYTES;
constexpr uint32_t STAGES = 3; /* More would fit, but are 1% to 2% slower. */

/* A stage has a step's codes, scales and rows. `shared.codes.empty` frees all three. */
struct Stream {
    Layout layout;
    uint32_t across, steps; /* a tile's jobs, and a job's steps */
};

/* A block's jobs. The used tiles come first in the list, and the next one is fetched ahead. */
struct Jobs {
    const Problem &p;
    uint32_t across, index;
    RowTile tile, next;

    __device__ Jobs(const Problem &problem, const Stream &stream)
        : p(problem), across(stream.across), index(blockIdx.x), tile(fetch(index)),
          next(fetch(index + gridDim.x)) {
    }

    __device__ RowTile fetch(uint32_t job) const {
        return job / across < p.groups.most_tiles ? p.groups.tile(job / across, p.rows) : RowTile{};
    }

    __device__ void advance() {
        index += gridDim.x;
        tile = next;
        next = fetch(index + gridDim.x);
    }

    /* Among its expert's features. */
    __device__ uint32_t first_feature(int half) const {
        return p.epilogue.kind == Epilogue::GATED ? index % across * HALF + half * p.epilogue.width
                                                  : index % across * FEATURES + half * HALF;
    }

    __device__ uint32_t stacked(uint32_t feature) const {
        return tile.expert * p.epilogue.features + feature;
    }
};

/* For one thread. It fills the ring while the kernel before this one still runs. */
__device__ void stream_codes(const Problem &p, const Stream &stream, Shared &shared) {
    RingPlace at;
    for (Jobs jobs(p, stream); jobs.tile.rows > 0; jobs.advance()) {
        const uint32_t features[] = {jobs.stacked(jobs.first_feature(0)),
                                     jobs.stacked(jobs.first_feature(1))};
        for (uint32_t step = 0; step < stream.steps; step++, at.advance(STAGES)) {
            shared.codes.empty[at.stage].wait(at.lap - 1);
            load_codes(p, features, step, false, stream.layout, shared, at.stage);
        }
    }
}

/* For a warp, in which eight lanes copy a row's box. What lies past the tile's rows may be
 * anything: a column of sums depends on its own row alone. */
template <int BOXES>
__device__ void stream_rows(const Problem &p, const Stream &stream, Shared &shared) {
    const uint32_t lane = lane_index(), box_bytes = stream.layout.in_bytes / BOXES;
    Jobs jobs(p, stream);
    wait_for_earlier_kernels();
    start_next_kernel();
    RingPlace at;
    for (; jobs.tile.rows > 0; jobs.advance()) {
        uint32_t own_start = p.groups.source(jobs.tile, lane) * p.in_pieces;
        for (uint32_t step = 0; step < stream.steps; step++, at.advance(STAGES)) {
            uint32_t to = shared_address(shared.memory + stream.layout.in(at.stage));
            shared.codes.empty[at.stage].wait(at.lap - 1);
            for (uint32_t first = 0; first < jobs.tile.rows; first += 4) {
                uint32_t row = first + lane / 8, start = warp_read(own_start, row);
#pragma unroll
                for (uint32_t box = 0; box < BOXES && row < jobs.tile.rows; box++) {
                    uint32_t piece = (step * BOXES + box) * 8 + lane % 8;
                    bool real = piece < p.in_pieces;
                    copy_async(to + box * box_bytes + swizzled(row, lane % 8 * 16),
                               static_cast<const uint4 *>(p.in) + start + (real ? piece : 0), real);
                }
            }
            shared.in.full[at.stage].arrive_after_copies();
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

/* A thread's feature in either half of a job. */
struct FeaturePair {
    uint32_t features[2];
    float factors[2], biases[2];

    __device__ FeaturePair(const Problem &p, const Jobs &jobs) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t own = jobs.first_feature(half) + threadIdx.x / 4;
            features[half] = own;
            factors[half] = p.codes.factors[jobs.stacked(own)];
            biases[half] = p.epilogue.bias && own < p.epilogue.features
                               ? p.epilogue.bias[jobs.stacked(own)]
                               : 0;
        }
    }

    template <st_dtype TYPE>
    __device__ void store(const Epilogue &epilogue, size_t row, float first, float second) const {
        auto *out = static_cast<uint16_t *>(epilogue.out) + row * epilogue.width;
        first = fmaf(first, factors[0], biases[0]);
        second = fmaf(second, factors[1], biases[1]);
        if (epilogue.kind == Epilogue::GATED)
            first = gated(epilogue.gate, first, second);
        uint32_t both = pack<TYPE>(first, second);
        if (features[0] < epilogue.width)
            out[features[0]] = both;
        if (features[1] < epilogue.width) // An up projection's features lie past the width.
            out[features[1]] = both >> 16;
    }
};

/* A row's sums are added in one order, however many octets of rows its tile has. */
template <st_dtype TYPE, Coding CODING, int OCTETS>
__device__ void run_job(const Problem &p, const Stream &stream, const Jobs &jobs, RingPlace &at,
                        Shared &shared) {
    constexpr int COLUMNS = shape_of(CODING).step_columns();
    const uint32_t lane = lane_index(),
                   box_bytes = stream.layout.in_bytes / (COLUMNS / BOX_COLUMNS);
    const FeaturePair pair(p, jobs);
    float sums[OCTETS][4] = {};
    for (uint32_t step = 0; step < stream.steps; step++, at.advance(STAGES)) {
        shared.codes.full[at.stage].wait(at.lap);
        shared.in.full[at.stage].wait(at.lap);
        Expander<TYPE, CODING> codes(p, stream.layout, shared, at.stage, threadIdx.x / WARP * 8,
                                     HALF);
        uint32_t rows = shared_address(shared.memory + stream.layout.in(at.stage)) +
                        swizzled(lane % 8, lane / 8 * 16);
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 32) {
            uint32_t first[4], second[4];
            codes.expand(first, column);
            codes.expand(second, column + 16);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                uint4 x = load_matrices((rows ^ column % BOX_COLUMNS * 2) +
                                        column / BOX_COLUMNS * box_bytes + octet * OCTET_BYTES);
                mma<TYPE>(sums[octet], first, x.x, x.y);
                mma<TYPE>(sums[octet], second, x.z, x.w);
            }
        }
        shared.codes.empty[at.stage].arrive_warp();
    }
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; i++) {
        uint32_t row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (row < jobs.tile.rows)
            pair.store<TYPE>(p.epilogue, jobs.tile.first_row + row, sums[i / 2][i % 2],
                             sums[i / 2][2 + i % 2]);
    }
}

template <st_dtype TYPE, Coding CODING>
__device__ void run_jobs(const Problem &p, const Stream &stream, Shared &shared) {
    Jobs jobs(p, stream);
    wait_for_earlier_kernels();
    for (RingPlace at; jobs.tile.rows > 0; jobs.advance()) {
        if (jobs.tile.rows <= 8)
            run_job<TYPE, CODING, 1>(p, stream, jobs, at, shared);
        else if (jobs.tile.rows <= 16)
            run_job<TYPE, CODING, 2>(p, stream, jobs, at, shared);
        else
            run_job<TYPE, CODING, 4>(p, stream, jobs, at, shared);
    }
}

template <st_dtype TYPE, Coding CODING>
__global__ __launch_bounds__(THREADS, 2) void stream_kernel(const __grid_constant__ Problem p,
                                                            const __grid_constant__ Stream stream) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    if (threadIdx.x == CONSUMERS)
        prefetch_map(p.codes_map);
    if (threadIdx.x < STAGES) {
        shared.codes.full[threadIdx.x].init(1);
        shared.codes.empty[threadIdx.x].init(WARPS);
        shared.in.full[threadIdx.x].init(WARP);
        publish_barriers();
    }
    __syncthreads();
    if (p.groups.just_listed)
        wait_for_earlier_kernels();
    if (warp_index() < WARPS)
        run_jobs<TYPE, CODING>(p, stream, shared);
    else if (warp_index() > WARPS)
        stream_rows<shape_of(CODING).step_columns() / BOX_COLUMNS>(p, stream, shared);
    else if (lane_index() == 0)
        stream_codes(p, stream, shared);
}

} // namespace

void coded_stream(Device *device, const Epilogue &epilogue, const uint16_t *in, const Codes &codes,
                  uint32_t rows, const RowGroups &groups) {
    Problem problem = {};
    dim3 tiles = plan(device, &problem, epilogue, codes, rows, groups, codes.inputs);
    problem.in = in;
    problem.in_pieces = codes.inputs / 8;
    uint64_t row_elements = codes.row_bytes / sizeof(uint16_t);
    problem.codes_map =
        streaming_map(device, codes.data, row_elements, {codes.features, row_elements, HALF});
    CodingShape shape = shape_of(codes.coding);
    uint32_t in_bytes = groups.tile_rows * shape.step_columns() * sizeof *in;
    uint32_t scale_bytes = FEATURES * shape.step_scale_bytes();
    Stream stream = {
        {in_bytes, STAGES, scale_bytes}, tiles.y, ST_CEIL_DIV(codes.row_bytes, STEP_BYTES)};
    uint32_t blocks = ST_MIN(tiles.y * tiles.z, 2U * device->multiprocessors);
    launch(device, {"sm90 coded_stream", blocks, THREADS, sizeof(Shared)},
           ST_KERNEL_FOR_CODING(device, stream_kernel, codes.coding), problem, stream);
}

} // namespace st::sm90
