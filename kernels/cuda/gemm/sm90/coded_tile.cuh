/* What Hopper's products with codes share.
 *
 * A block streams 128 features of codes past a tile of rows, and takes half of a multiprocessor.
 * All but coded_stream.cu have the shape of few_row_gemm.cu: a block has one tile, and a cluster
 * may divide the inputs. */
#pragma once

#include <algorithm>

#include "kernels/cuda/gemm/codes.cuh"
#include "kernels/cuda/gemm/sm90/few_row_finish.cuh"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/runtime/launch.cuh"

#include "kernels/cuda/sm90/wgmma.cuh"

namespace st::sm90::coded {

using namespace few_row;

constexpr int MOST_STAGES = 8;
constexpr uint32_t LEAD = 6;
constexpr int CODE_BYTES = FEATURES * STEP_BYTES, RING_BYTES = (113 << 10) - 256;

struct Ring {
    Barrier full[MOST_STAGES], empty[MOST_STAGES];
};

struct Shared {
    char memory[RING_BYTES]; /* the rings' stages, and in the end the partial sums */
    Ring codes, in;

    __device__ PartialRow *partials() {
        return reinterpret_cast<PartialRow *>(memory);
    }
};

/* Shared memory holds the codes' stages, then the rows', then the scales'. */
struct Layout {
    uint32_t in_bytes, in_stages, scale_bytes, code_stages;

    __host__ __device__ constexpr Layout(uint32_t in_stage, uint32_t in_count, uint32_t scale_stage)
        : in_bytes(in_stage), in_stages(in_count), scale_bytes(scale_stage),
          code_stages((RING_BYTES - in_stages * in_bytes) / (CODE_BYTES + scale_bytes)) {
    }

    __host__ __device__ constexpr uint32_t in(uint32_t stage) const {
        return code_stages * CODE_BYTES + stage * in_bytes;
    }

    __host__ __device__ constexpr uint32_t scales(uint32_t stage) const {
        return in(in_stages) + stage * scale_bytes;
    }
};

struct Problem {
    CUtensorMap codes_map, in_map; /* the second, unless the rows are gathered */
    Codes codes;
    Epilogue epilogue;
    const void *in;
    uint32_t in_pieces; /* of 16 bytes, in a row of `in` */
    uint32_t rows, box_rows;
    uint32_t lead; /* how many steps before its last load a block starts the next kernel */
    RowGroups groups;
};

/* Fills in all but the rows' map, and gives the grid. A block takes `least_inputs` or more. */
inline dim3 plan(Device *device, Problem *p, const Epilogue &epilogue, const Codes &codes,
                 uint32_t rows, const RowGroups &groups, uint32_t least_inputs) {
    uint32_t across = epilogue.kind == Epilogue::GATED ? ST_CEIL_DIV(epilogue.width, HALF)
                                                       : ST_CEIL_DIV(epilogue.features, FEATURES);
    uint32_t down = groups.most_tiles, steps = ST_CEIL_DIV(codes.row_bytes, STEP_BYTES);
    // More blocks draw memory more evenly, but leave the next kernel fewer places to start in.
    uint32_t splits = std::min({device->multiprocessors * 25 / 16 / (across * down), steps,
                                codes.inputs / least_inputs, uint32_t{MAX_SPLITS}});
    // A few blocks more than the card holds would be left to run alone. So each is halved, and the
    // last ones let the next kernel fetch beside them.
    uint32_t places = 2 * device->multiprocessors;
    bool overflows = down == 1 && across > places && across <= places * 5 / 4;
    splits = overflows ? ST_MIN(steps, 2) : splits;
    p->lead = overflows ? steps : LEAD;
    uint64_t row_elements = codes.row_bytes / sizeof(uint16_t);
    p->codes_map =
        tensor_map(device, codes.data, row_elements, {{codes.features, row_elements, HALF}});
    p->codes = codes;
    p->epilogue = epilogue;
    p->rows = rows;
    p->groups = groups;
    return {ST_MAX(splits, 1), across, down};
}

inline void set_rows(Device *device, Problem *p, const void *in, uint32_t row_bytes,
                     uint32_t box_rows) {
    uint64_t row_elements = row_bytes / sizeof(uint16_t);
    p->in = in;
    p->in_pieces = row_bytes / 16;
    p->box_rows = box_rows;
    if (!p->groups.sources)
        p->in_map = tensor_map(device, in, row_elements, {{p->rows, row_elements, box_rows}});
}

/* Sets up the block's barriers, and finds its tile. A block whose tile is unused may then end. */
__device__ inline RowTile begin_tile(const Problem &p, Shared &shared) {
    if (threadIdx.x == CONSUMERS)
        prefetch_map(p.codes_map);
    if (threadIdx.x == CONSUMERS + WARP && !p.groups.sources)
        prefetch_map(p.in_map);
    if (threadIdx.x < MOST_STAGES) {
        shared.codes.full[threadIdx.x].init(1);
        shared.codes.empty[threadIdx.x].init(CONSUMERS / WARP);
        shared.in.full[threadIdx.x].init(p.groups.sources ? WARP : 1);
        shared.in.empty[threadIdx.x].init(CONSUMERS / WARP);
        publish_barriers();
    }
    if (p.groups.just_listed)
        wait_for_earlier_kernels();
    RowTile tile = p.groups.tile(blockIdx.z, p.rows);
    __syncthreads();
    if (tile.rows == 0)
        wait_for_earlier_kernels();
    return tile;
}

/* For every thread, at the kernel's end. */
__device__ inline void end_tile(const Share &share) {
    __syncwarp();
    if (share.splits > 1 && threadIdx.x >= CONSUMERS)
        meet_cluster(); // The consumers have met here to exchange their sums.
    if (share.splits > 1)
        meet_cluster(); // The others may still be reading this block's sums.
}

/* The first of the stacked features that a warpgroup multiplies. */
__device__ inline uint32_t first_feature(const Problem &p, const Share &share, RowTile tile,
                                         int half) {
    return tile.expert * p.epilogue.features + (half ? share.features[1] : share.features[0]);
}

/* For one thread. It fills a stage with one step's codes and scales, from each half's first stacked
 * feature on. */
__device__ inline void load_codes(const Problem &p, const uint32_t (&features)[2], uint32_t step,
                                  bool read_again, Layout layout, Shared &shared, uint32_t stage) {
    const uint32_t scale_bytes = p.codes.scales ? layout.scale_bytes / FEATURES : 0;
    const uint32_t half_bytes = HALF * scale_bytes >> p.codes.scale_shift;
    Barrier &full = shared.codes.full[stage];
    full.arrive_expecting(CODE_BYTES + 2 * half_bytes);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        char *to = shared.memory + stage * CODE_BYTES + half * HALF * STEP_BYTES;
        if (read_again)
            load_box(to, full, p.codes_map, step * BOX_COLUMNS, features[half]);
        else
            load_box_once(to, full, p.codes_map, step * BOX_COLUMNS, features[half]);
        size_t row = size_t{step} * p.codes.scale_rows + (features[half] >> p.codes.scale_shift);
        if (scale_bytes > 0)
            load_bytes(shared.memory + layout.scales(stage) + half * half_bytes, full,
                       p.codes.scales + row * scale_bytes, half_bytes);
    }
}

/* For one thread. It fills the ring while the kernel before this one still runs. */
__device__ inline void fetch_codes(const Problem &p, const Share &share, RowTile tile,
                                   Layout layout, Shared &shared) {
    const uint32_t ahead = min(layout.code_stages, share.steps);
    const uint32_t features[] = {first_feature(p, share, tile, 0),
                                 first_feature(p, share, tile, 1)};
    // Other tiles are then likely to read the same codes soon.
    const bool read_again = p.groups.tile_rows == 128 && p.rows > 128;
    RingPlace at;
    auto load = [&](uint32_t step) {
        load_codes(p, features, share.first_step + step, read_again, layout, shared, at.stage);
        at.advance(layout.code_stages);
    };
    for (uint32_t step = 0; step < ahead; step++)
        load(step);
    wait_for_earlier_kernels();
    for (uint32_t step = ahead; step < share.steps; step++) {
        if (step + p.lead >= share.steps)
            start_next_kernel();
        shared.codes.empty[at.stage].wait(at.lap - 1);
        load(step);
    }
    start_next_kernel();
}

/* The boxes of 128 bytes that a block reads of each row, and how many make a stage. */
struct RowBoxes {
    uint32_t first, count, per_stage;
};

/* For one thread. What lies past the tile's rows may be anything: a column of sums depends on its
 * own row alone. */
__device__ inline void copy_rows(const Problem &p, RowBoxes boxes, RowTile tile, Layout layout,
                                 Shared &shared) {
    const uint32_t rows = ST_ROUND_UP(tile.rows, p.box_rows),
                   box_bytes = layout.in_bytes / boxes.per_stage;
    wait_for_earlier_kernels();
    RingPlace at;
    for (uint32_t box = boxes.first; box < boxes.first + boxes.count;
         at.advance(layout.in_stages)) {
        Barrier &full = shared.in.full[at.stage];
        char *to = shared.memory + layout.in(at.stage);
        shared.in.empty[at.stage].wait(at.lap - 1);
        full.arrive_expecting(boxes.per_stage * rows * BOX_ROW_BYTES);
        for (uint32_t i = 0; i < boxes.per_stage; i++, box++, to += box_bytes)
#pragma unroll 1
            for (uint32_t row = 0; row < rows; row += p.box_rows)
                load_box(to + row * BOX_ROW_BYTES, full, p.in_map, box * BOX_COLUMNS,
                         tile.first_row + row);
    }
}

/* For a warp, in which eight lanes copy a row's box. Consumers must call fence_async. */
template <int MOST_ROWS>
__device__ void gather_rows(const Problem &p, RowBoxes boxes, RowTile tile, Layout layout,
                            Shared &shared) {
    uint32_t lane = lane_index(), starts[MOST_ROWS / 4]; // in pieces of 16 bytes
#pragma unroll
    for (int i = 0; i < MOST_ROWS / 4; i++)
        starts[i] = p.groups.source(tile, 4 * i + lane / 8) * p.in_pieces;
    const uint32_t places[] = {swizzled(lane / 8, lane % 8 * 16),
                               swizzled(4 + lane / 8, lane % 8 * 16)};
    const uint32_t box_bytes = layout.in_bytes / boxes.per_stage;
    wait_for_earlier_kernels();
    RingPlace at;
    for (uint32_t box = boxes.first; box < boxes.first + boxes.count;
         at.advance(layout.in_stages)) {
        uint32_t to = shared_address(shared.memory + layout.in(at.stage));
        shared.in.empty[at.stage].wait(at.lap - 1);
#pragma unroll 1
        for (uint32_t n = 0; n < boxes.per_stage; n++, box++, to += box_bytes) {
            uint32_t piece = box * 8 + lane % 8;
            bool real = piece < p.in_pieces;
            const uint4 *from = static_cast<const uint4 *>(p.in) + (real ? piece : 0);
#pragma unroll
            for (int i = 0; i < MOST_ROWS / 4; i++)
                if (i < 2 || i / 2 * 8U < tile.rows)
                    copy_async(to + i / 2 * 8 * BOX_ROW_BYTES + places[i % 2], from + starts[i],
                               real);
        }
        shared.in.full[at.stage].arrive_after_copies();
    }
    commit_copies();
    wait_for_copies<0>();
}

/* For the two warps after the consumers. */
template <int TILE_ROWS>
__device__ void produce(const Problem &p, const Share &share, RowBoxes boxes, RowTile tile,
                        Layout layout, Shared &shared) {
    if (warp_index() == CONSUMERS / WARP) {
        if (lane_index() == 0)
            fetch_codes(p, share, tile, layout, shared);
    } else if (!p.groups.sources) {
        if (lane_index() == 0)
            copy_rows(p, boxes, tile, layout, shared);
    } else if (TILE_ROWS < 128 && tile.rows <= 8) {
        gather_rows<8>(p, boxes, tile, layout, shared);
    } else {
        gather_rows<TILE_ROWS>(p, boxes, tile, layout, shared);
    }
}

/* A consumer's upper feature among the block's. Its lower one is 8 further on. */
__device__ inline int own_feature() {
    return threadIdx.x / WARP * 16 + lane_index() / 4;
}

__device__ inline float2 load_factors(const Problem &p, const Share &share, RowTile tile) {
    const float *own = p.codes.factors + first_feature(p, share, tile, threadIdx.x / WARPGROUP) +
                       own_feature() % HALF;
    return {own[0], own[8]};
}

/* Expands a thread's part of one step's codes, 16 columns at a time and in their order. */
template <st_dtype TYPE, Coding CODING> struct Expander {
    uint32_t row;          /* the swizzled address that the thread gives ldmatrix */
    const uint8_t *scales; /* of its upper feature */
    bool has_scales;
    uint32_t to_lower; /* the bytes from those to its lower feature's */
    uint4 words;
    GroupScale upper, lower;

    /* A warp's upper features are the block's eight from `first`, and its lower ones are `apart`
     * further on. */
    __device__ Expander(const Problem &p, Layout layout, Shared &shared, uint32_t stage,
                        uint32_t first = threadIdx.x / WARP * 16, uint32_t apart = 8)
        : row(shared_address(shared.memory) + stage * CODE_BYTES +
              swizzled(first + lane_index() % 8 + lane_index() / 8 % 2 * apart,
                       lane_index() / 16 * 16)),
          scales(reinterpret_cast<uint8_t *>(shared.memory) + layout.scales(stage) +
                 scale_place(p, first + lane_index() / 4)),
          has_scales(p.codes.scales), to_lower(scale_place(p, apart)), words{}, upper{}, lower{} {
    }

    static __device__ uint32_t scale_place(const Problem &p, uint32_t feature) {
        return (feature >> (CODING == Coding::FP8 ? p.codes.scale_shift : 0)) *
               shape_of(CODING).step_scale_bytes();
    }

    __device__ void expand(uint32_t (&weights)[4], int column) {
        constexpr CodingShape SHAPE = shape_of(CODING);
        constexpr int PAIRS = SHAPE.pairs_per_word(), PIECE_COLUMNS = 8 * PAIRS;
        if (column % (2 * PIECE_COLUMNS) == 0)
            words = load_matrices(row ^ column / PIECE_COLUMNS * 16);
        if (column % SHAPE.group == 0) {
            const uint8_t *stored = scales + column / SHAPE.group * SHAPE.scale_bytes;
            upper = load_scale<TYPE, CODING>(stored, has_scales);
            lower = load_scale<TYPE, CODING>(stored + to_lower, has_scales);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int eighth = column / 8 + i, pair = eighth % PAIRS;
            bool second = eighth / PAIRS % 2;
            weights[2 * i] = expand_pair<TYPE, CODING>(second ? words.z : words.x, pair, upper);
            weights[2 * i + 1] = expand_pair<TYPE, CODING>(second ? words.w : words.y, pair, lower);
        }
    }
};

/* Once every consumer has left the rings, puts the block's sums in their place. `row_factors` may
 * be null. */
template <int COUNT>
__device__ inline void store_partials(float (&sums)[COUNT], float2 factors,
                                      const float *row_factors, Shared &shared) {
    pin(sums);
    sync_threads(1, CONSUMERS);
#pragma unroll
    for (int first = 0; first < COUNT; first += 4) {
        int row = 2 * first + lane_index() % 4 * 2;
        float2 of_rows =
            row_factors ? *reinterpret_cast<const float2 *>(row_factors + row) : float2{1, 1};
#pragma unroll
        for (int i = 0; i < 4; i++)
            shared.partials()[row + i % 2][own_feature() + i / 2 * 8] =
                sums[first + i] * (i / 2 ? factors.y : factors.x) * (i % 2 ? of_rows.y : of_rows.x);
    }
}

/* The epilogue as a tile sees it: with its own rows first, and its expert's bias. */
__device__ inline Epilogue epilogue_for(Epilogue epilogue, RowTile tile, bool scaled = false) {
    epilogue.scaled = scaled;
    size_t element_bytes = epilogue.kind == Epilogue::LOGITS ? sizeof(float) : sizeof(uint16_t);
    epilogue.out =
        static_cast<char *>(epilogue.out) + element_bytes * tile.first_row * epilogue.width;
    epilogue.rows += tile.first_row;
    epilogue.bias = epilogue.bias ? epilogue.bias + tile.expert * epilogue.features : nullptr;
    return epilogue;
}

__device__ inline void share_partials(const Share &share) {
    share.splits > 1 ? sync_cluster() : sync_threads(1, CONSUMERS);
}

/* An expert's tile is short, so its epilogue counts. It has no other block's sums to add, and reads
 * nothing from memory but the bias. */
template <st_dtype TYPE>
__device__ void finish_alone(const Epilogue &epilogue, const Share &share, uint32_t rows,
                             Shared &shared) {
    uint32_t column = threadIdx.x % 16 * 4;
    uint32_t low = share.features[0] + column, high = share.features[1] + column;
    float4 low_bias = with_bias(epilogue, {}, low), high_bias = with_bias(epilogue, {}, high);
    sync_threads(1, CONSUMERS);
    if (low >= epilogue.width)
        return;
#pragma unroll 2
    for (uint32_t row = threadIdx.x / 16; row < rows; row += CONSUMERS / 16) {
        float4 first = load4(shared.partials()[row] + column) + low_bias;
        float4 second = load4(shared.partials()[row] + HALF + column) + high_bias;
        uint16_t *out = static_cast<uint16_t *>(epilogue.out) + size_t{row} * epilogue.width;
        if (epilogue.kind == Epilogue::GATED) {
            finish_gated<TYPE>(epilogue, epilogue.gate, row, low, first, second);
        } else {
            store4<TYPE>(out + low, first);
            if (high < epilogue.width)
                store4<TYPE>(out + high, second);
        }
    }
}

/* The consumers' end of a tile. With few rows the time of the epilogue is all latency, so what it
 * needs of global memory is fetched when this is made, which may be before the products. */
template <st_dtype TYPE, int TILE_ROWS> struct TileFinisher {
    const Epilogue &epilogue;
    const Share &share;
    uint32_t rows;
    Finisher<TYPE, Epilogue::QKV, 16> heads;
    Finisher<TYPE, Epilogue::ADD, TILE_ROWS> residual;

    __device__ TileFinisher(const Epilogue &of, const Share &block, RowTile tile)
        : epilogue(of), share(block), rows(tile.rows),
          heads(epilogue, share, epilogue.kind == Epilogue::QKV ? rows : 0),
          residual(epilogue, share, epilogue.kind == Epilogue::ADD ? rows : 0) {
    }

    /* After store_partials. */
    __device__ void run(Shared &shared) {
        Epilogue::Kind kind = epilogue.kind;
        bool stores = kind == Epilogue::ACTIVATED && epilogue.activation == ST_ACTIVATION_NONE;
        if (share.splits == 1 && (stores || kind == Epilogue::GATED))
            return finish_alone<TYPE>(epilogue, share, rows, shared);
        share_partials(share);
        if (kind == Epilogue::QKV)
            heads.run(shared.partials());
        else if (kind == Epilogue::ADD)
            residual.run(shared.partials());
        else if (kind == Epilogue::GATED)
            Finisher<TYPE, Epilogue::GATED, 16>(epilogue, share, rows).run(shared.partials());
        else
            Finisher<TYPE, Epilogue::LOGITS, 16>(epilogue, share, rows).run(shared.partials());
    }
};

} // namespace st::sm90::coded
