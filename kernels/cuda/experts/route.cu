/* Nothing returns to the host, so a graph can replay it. One block lists the tiles once all rows
 * have chosen. No expert can be read until then, so with few rows one kernel does everything. */
#include "kernels/cuda/experts/route.h"

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/projection.h"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/runtime/launch.cuh"
#include "kernels/cuda/sm90/async.cuh"
#include "kernels/cuda/warp.cuh"

namespace st {
namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int EACH = 2; /* pieces of 16 bytes that a thread of route_few holds of each feature */
constexpr uint32_t FUSED_ROWS = WARPS, CLUSTER_ROWS = 8 * WARPS, PREFETCH_PIECE = 4096;

struct Routing {
    Router router;
    ExpertsWorkspace workspace;
    st_matrix norm;
    const uint16_t *x;
    uint16_t *normed;
    uint32_t
        choosers; /* the blocks after these write `normed`, which the choice does not wait for */
    const uint8_t *first_codes; /* which are fetched into L2 meanwhile */
    uint32_t prefetched_bytes;
    const Row *places; /* null if no row is padding */
    uint32_t rows, logit_width, most_tiles, tile_rows;
    bool x_is_ready; /* the router's product starts the routing only after its own wait */
};

__device__ inline uint32_t largest_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(~0U, value);
#else
    return warp_max(value);
#endif
}

/* An integer that is ordered as the float is, and above 0. */
__device__ inline uint32_t key_of(float value) {
    uint32_t bits = __float_as_uint(value + 0.0F);
    return max(bits >> 31 ? ~bits : bits | 1U << 31, 1U);
}

__device__ inline float value_of(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & ~(1U << 31) : ~key);
}

/* For a warp. */
template <st_dtype TYPE> __device__ float row_factor(const Routing &r, uint32_t row) {
    auto *pieces = reinterpret_cast<const uint4 *>(r.x + size_t{row} * r.norm.inputs);
    float squares = 0;
#pragma unroll 8
    for (uint32_t i = lane_index(); i < r.norm.inputs / 8; i += WARP)
        squares = add_squares<TYPE>(squares, pieces[i]);
    return norm_factor(warp_sum(squares), r.norm.inputs, r.norm.epsilon);
}

/* For the blocks after the choosers. */
__device__ inline void prefetch_codes([[maybe_unused]] const Routing &r) {
#if __CUDA_ARCH__ >= 900
    for (uint32_t at = (threadIdx.x * r.rows + blockIdx.x - r.choosers) * PREFETCH_PIECE;
         at < r.prefetched_bytes; at += THREADS * r.rows * PREFETCH_PIECE)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(r.first_codes + at),
                     "n"(PREFETCH_PIECE));
#endif
}

/* For a block after the choosers. It takes one row. */
template <st_dtype TYPE> __device__ void write_normed(const Routing &r) {
    size_t row = blockIdx.x - r.choosers, width = r.norm.inputs;
    if (row >= r.rows) // It only fills up a cluster.
        return wait_for_earlier_kernels();
    prefetch_codes(r);
    start_next_kernel();
    wait_for_earlier_kernels();
    __shared__ float by_warp[WARPS];
    float squares = 0;
#pragma unroll 2
    for (size_t column = threadIdx.x * 8; column < width; column += THREADS * 8)
        squares = add_squares<TYPE>(squares,
                                    *reinterpret_cast<const uint4 *>(r.x + row * width + column));
    squares = warp_sum(squares);
    if (lane_index() == 0)
        by_warp[threadIdx.x / WARP] = squares;
    __syncthreads();
    float factor =
        norm_factor(warp_sum<WARPS>(by_warp[threadIdx.x % WARPS]), width, r.norm.epsilon);
#pragma unroll 2
    for (size_t column = threadIdx.x * 4; column < width; column += THREADS * 4)
        store4<TYPE>(r.normed + row * width + column, load4<TYPE>(r.x + row * width + column) *
                                                          factor * load4(r.norm.gain + column));
}

/* For a warp. `factor` turns the router's products into logits. Each lane uses only its own share
 * of `keys`. */
__device__ void choose(const Routing &r, uint32_t row, float factor, uint32_t *keys,
                       uint32_t *counts) {
    const Router &router = r.router;
    uint32_t lane = lane_index(), own_key = 0, own_expert = 0;
    bool real = !r.places || r.places[row].block >= 0;
    float *products = r.workspace.logits + size_t{row} * r.logit_width;
#pragma unroll 4
    for (uint32_t e = lane; e < router.count; e += WARP)
        keys[e] = key_of(__ldcg(products + e) * factor + (router.bias ? router.bias[e] : 0));
    bool has_gate = lane == router.per_token && r.logit_width > router.count;
    float shared_gate = has_gate ? __ldcg(products + router.count) * factor : 0;
    for (uint32_t turn = 0; turn < router.per_token; turn++) {
        uint32_t best = 0, at = 0;
#pragma unroll 4
        for (uint32_t e = lane; e < router.count; e += WARP)
            if (keys[e] > best)
                best = keys[e], at = e;
        uint32_t top = largest_in_warp(best), winner = ~largest_in_warp(best == top ? ~at : 0);
        if (winner % WARP == lane)
            keys[winner] = 0;
        if (lane == turn)
            own_key = top, own_expert = winner;
    }
    float largest = value_of(warp_read(own_key, 0));
    float share = lane < router.per_token ? __expf(value_of(own_key) - largest) : 0, total = share;
    for (uint32_t e = lane; router.kind == ST_ROUTER_SOFTMAX_OF_ALL && e < router.count; e += WARP)
        total += keys[e] ? __expf(value_of(keys[e]) - largest) : 0;
    Choice choice = {NOT_HELD, 0, share / warp_sum(total)};
    if (has_gate)
        products[router.count] = shared_gate;
    if (lane >= router.pairs_per_row())
        return;
    bool is_shared = lane == router.per_token;
    if (is_shared)
        choice.weight = has_gate ? sigmoid(shared_gate) : 1;
    if (real && (is_shared || own_expert - router.first_held < router.held)) {
        choice.expert = is_shared ? router.held : own_expert - router.first_held;
        choice.rank = atomicAdd(counts + choice.expert, 1);
        r.workspace.sources[choice.expert * r.rows + choice.rank] = row;
    }
    r.workspace.choices[row * router.pairs_per_row() + lane] = choice;
}

/* For a block: the sum of `value` over the threads before this one, and over all. */
__device__ uint64_t sum_before(uint64_t value, uint64_t *all) {
    __shared__ uint64_t by_warp[WARPS];
    uint64_t through = value;
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        uint64_t earlier = warp_read(through, lane_index() - distance);
        through += lane_index() >= distance ? earlier : 0;
    }
    if (lane_index() == WARP - 1)
        by_warp[threadIdx.x / WARP] = through;
    __syncthreads();
    *all = 0;
#pragma unroll
    for (uint32_t warp = 0; warp < WARPS; warp++) {
        through += warp < threadIdx.x / WARP ? by_warp[warp] : 0;
        *all += by_warp[warp];
    }
    return through - value;
}

/* For a block. One scan counts three things: pairs, tiles and experts in use. */
__device__ void list_tiles(const Routing &r, const uint32_t *counts) {
    constexpr int TILES_AT = 32, EXPERTS_AT = 52;
    auto tiles_in = [](uint64_t sums) {
        return sums >> TILES_AT & ((1 << (EXPERTS_AT - TILES_AT)) - 1);
    };
    uint32_t each = ST_CEIL_DIV(r.router.stacked(), THREADS), first = threadIdx.x * each;
    uint32_t end = min(first + each, r.router.stacked());
    uint64_t own = 0, all;
    for (uint32_t e = first; e < end; e++)
        own += counts[e] + (uint64_t{ST_CEIL_DIV(counts[e], r.tile_rows)} << TILES_AT) +
               (uint64_t{counts[e] > 0 && e < r.router.held} << EXPERTS_AT);
    uint64_t before = sum_before(own, &all);
    uint32_t slot = static_cast<uint32_t>(before), tile = tiles_in(before);
    for (uint32_t e = first; e < end; slot += counts[e++]) {
        r.workspace.starts[e] = slot;
        for (uint32_t done = 0; done < counts[e]; done += r.tile_rows)
            r.workspace.tiles[tile++] = {slot + done, min(counts[e] - done, r.tile_rows), e,
                                         e * r.rows + done};
    }
    for (tile = tiles_in(all) + threadIdx.x; tile < r.most_tiles; tile += THREADS)
        r.workspace.tiles[tile] = {};
    if (threadIdx.x == 0) {
        using Counter = unsigned long long;
        atomicAdd(reinterpret_cast<Counter *>(&r.router.usage->runs), 1);
        atomicAdd(reinterpret_cast<Counter *>(&r.router.usage->experts_read), all >> EXPERTS_AT);
    }
}

/* True in the last chooser to get here, which then sees what the others have written. */
__device__ bool is_last_block(const Routing &r) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        uint32_t others = r.choosers - 1;
        __threadfence();
        last = atomicInc(r.workspace.counts + r.router.count + 1, others) == others;
        __threadfence();
    }
    return __syncthreads_or(last);
}

/* Shared memory holds a count for each expert and the shared one, then each warp's keys. */
__device__ inline uint32_t *keys_in(uint32_t *memory, const Routing &r) {
    return memory + 1 + (1 + threadIdx.x / WARP) * r.router.count;
}

/* A warp takes a row. `tally` counts each expert's rows. */
template <st_dtype TYPE>
__device__ inline void choose_for_row(const Routing &r, uint32_t *memory, uint32_t *tally) {
    uint32_t row = blockIdx.x * WARPS + threadIdx.x / WARP;
    if (!r.x_is_ready)
        wait_for_earlier_kernels();
    float factor = row_factor<TYPE>(r, min(row, r.rows - 1)) * r.router.unscale;
    wait_for_earlier_kernels();
    if (row < r.rows)
        choose(r, row, factor, keys_in(memory, r), tally);
}

template <st_dtype TYPE> __global__ __launch_bounds__(THREADS) void route_many(Routing r) {
    extern __shared__ uint32_t counts[];
    if (blockIdx.x >= r.choosers)
        return write_normed<TYPE>(r);
    start_next_kernel();
    choose_for_row<TYPE>(r, counts, r.workspace.counts);
    if (!is_last_block(r))
        return;
#pragma unroll 2
    for (uint32_t e = threadIdx.x; e < r.router.stacked(); e += THREADS)
        counts[e] = __ldcg(r.workspace.counts + e);
    for (uint32_t e = threadIdx.x; e < r.router.stacked(); e += THREADS)
        r.workspace.counts[e] = 0;
    __syncthreads();
    list_tiles(r, counts);
}

/* For sm90. The choosers are one cluster, and count in its first block's shared memory. */
template <st_dtype TYPE>
__global__ __launch_bounds__(THREADS) void route_in_cluster([[maybe_unused]] Routing r) {
#if __CUDA_ARCH__ >= 900
    extern __shared__ uint32_t counts[];
    if (blockIdx.x >= r.choosers)
        return write_normed<TYPE>(r);
    start_next_kernel();
    for (uint32_t e = threadIdx.x; e < r.router.stacked(); e += THREADS)
        counts[e] = 0;
    sm90::sync_cluster();
    choose_for_row<TYPE>(r, counts, const_cast<uint32_t *>(sm90::in_block(counts, 0)));
    sm90::meet_cluster(); // Each count has returned a rank, so it is complete.
    if (blockIdx.x == 0)
        list_tiles(r, counts);
#endif
}

template <st_dtype TYPE> __device__ inline float dot(uint4 a, uint4 b) {
    float4 products = unpack4<TYPE>({a.x, a.y}) * unpack4<TYPE>({b.x, b.y}) +
                      unpack4<TYPE>({a.z, a.w}) * unpack4<TYPE>({b.z, b.w});
    return products.x + products.y + products.z + products.w;
}

/* A block takes one row and WARPS of the router's features, and its threads divide the inputs. They
 * fetch their first weights while the kernel before this one still runs. */
template <st_dtype TYPE>
__global__ __launch_bounds__(THREADS) void route_few(Routing r, const uint16_t *router) {
    extern __shared__ uint32_t counts[];
    __shared__ float partials[WARPS + 1][WARPS]; /* the last is of squares */
    if (blockIdx.x >= r.choosers)
        return write_normed<TYPE>(r);
    uint32_t row = blockIdx.x % r.rows, first = blockIdx.x / r.rows * WARPS, width = r.norm.inputs;
    uint4 weights[EACH][WARPS];
    auto fetch = [&](uint32_t done) {
#pragma unroll
        for (int n = 0; n < EACH * WARPS; n++) {
            uint32_t column = done + (n / WARPS * THREADS + threadIdx.x) * 8;
            const uint16_t *from =
                router + size_t{min(first + n % WARPS, r.logit_width - 1)} * width;
            weights[n / WARPS][n % WARPS] =
                column < width ? *reinterpret_cast<const uint4 *>(from + column) : uint4{};
        }
    };
    fetch(0);
    for (uint32_t e = threadIdx.x; e < r.router.stacked(); e += THREADS)
        counts[e] = 0;
    start_next_kernel();
    wait_for_earlier_kernels();
    float sums[WARPS + 1] = {};
    for (uint32_t done = 0; done < width; done += EACH * THREADS * 8) {
        uint4 bits[EACH];
#pragma unroll
        for (int n = 0; n < EACH; n++) {
            uint32_t column = done + (n * THREADS + threadIdx.x) * 8;
            bits[n] = column < width
                          ? *reinterpret_cast<const uint4 *>(r.x + size_t{row} * width + column)
                          : uint4{};
        }
        if (done > 0)
            fetch(done);
#pragma unroll
        for (int n = 0; n < EACH && done + n * THREADS * 8 < width; n++) {
            sums[WARPS] = add_squares<TYPE>(sums[WARPS], bits[n]);
#pragma unroll
            for (int i = 0; i < WARPS; i++)
                sums[i] += dot<TYPE>(bits[n], weights[n][i]);
        }
    }
#pragma unroll
    for (int i = 0; i <= WARPS; i++) {
        float sum = warp_sum(sums[i]);
        if (lane_index() == 0)
            partials[i][threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    float product = 0, squares = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        product += partials[threadIdx.x % WARPS][warp], squares += partials[WARPS][warp];
    if (threadIdx.x < WARPS && first + threadIdx.x < r.logit_width)
        r.workspace.logits[row * r.logit_width + first + threadIdx.x] =
            product * norm_factor(squares, width, r.norm.epsilon) * r.router.unscale;
    if (!is_last_block(r))
        return;
    if (threadIdx.x / WARP < r.rows)
        choose(r, threadIdx.x / WARP, 1, keys_in(counts, r), counts);
    __syncthreads();
    list_tiles(r, counts);
}

/* Memory would idle during the routing. When the rows are so many that most experts will be chosen,
 * and so few that reading them takes the time, the first experts are read on the chance. */
uint32_t bytes_to_prefetch(const Device *device, const st_experts *experts, uint32_t rows,
                           const RowGroups &groups) {
    const Codes &codes = experts->gate_up.codes;
    if (!device->sm90 || groups.tile_rows == 128 ||
        2 * rows * experts->router.per_token < 3 * experts->router.count)
        return 0;
    size_t bytes = ST_MIN(device->l2_bytes / 3, size_t{codes.features} * codes.row_bytes);
    return bytes / PREFETCH_PIECE * PREFETCH_PIECE;
}

} // namespace

void route(st_step *step, const uint16_t *x, const st_experts *experts, uint32_t rows,
           const RowGroups &groups) {
    Device *device = step->device;
    uint32_t features = experts->logits->features;
    bool few = rows <= FUSED_ROWS;
    Routing routing = {experts->router,
                       step->experts,
                       *experts->norm,
                       x,
                       step->normed,
                       few ? ST_CEIL_DIV(features, WARPS) * rows : ST_CEIL_DIV(rows, WARPS),
                       experts->gate_up.codes.data,
                       bytes_to_prefetch(device, experts, rows, groups),
                       rows == step->batch.shape.rows ? step->batch.rows : nullptr,
                       rows,
                       features,
                       groups.most_tiles,
                       groups.tile_rows,
                       device->sm90 && rows <= sm90::FEW_ROWS};
    Launch shape = {"route", routing.choosers + rows, THREADS,
                    (1 + (1 + WARPS) * experts->router.count) * sizeof(uint32_t)};
    if (few)
        return launch(device, shape, ST_KERNEL_FOR(device, route_few), routing,
                      experts->logits->weights);
    project_logits(step, step->experts.logits, x, experts->logits, rows);
    if (!device->sm90 || rows > CLUSTER_ROWS)
        return launch(device, shape, ST_KERNEL_FOR(device, route_many), routing);
    shape.cluster = routing.choosers;
    shape.grid.x = ST_CEIL_DIV(shape.grid.x, shape.cluster) * shape.cluster;
    launch(device, shape, ST_KERNEL_FOR(device, route_in_cluster), routing);
}

} // namespace st
