/* The end of a few-row projection: adding the cluster's partial sums, and the epilogue.
 *
 * Memory idles until this is done, and its time is all latency. So what it needs of global memory
 * is fetched before the products are made, and a thread has all its loads in flight at once. */
#pragma once

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/sm90/gemm.h"
#include "kernels/cuda/sm90/async.cuh"

namespace st::sm90::few_row {

constexpr int HALF = 64, FEATURES = 2 * HALF; /* a warpgroup's, and a block's */
constexpr int CONSUMERS = 2 * WARPGROUP, MAX_SPLITS = 8;
constexpr int SQUARES = FEATURES; /* where a row of partial sums has its sum of squares */

using PartialRow = float[FEATURES + 4]; /* the padding spreads a column over the banks */

/* A block's share: its two halves' first features, and its steps, each of one box. */
struct Share {
    uint32_t tile, split, splits, features[2], first_step, steps;

    __device__ Share(const Epilogue &epilogue, bool gated, uint32_t step_inputs = BOX_COLUMNS)
        : tile(blockIdx.y), split(blockIdx.x), splits(gridDim.x) {
        features[0] = tile * (gated ? HALF : FEATURES);
        features[1] = features[0] + (gated ? epilogue.width : HALF);
        uint32_t all = ST_CEIL_DIV(epilogue.inputs, step_inputs);
        first_step = all * split / splits;
        steps = all * (split + 1) / splits - first_step;
    }

    __device__ int column(uint32_t step) const {
        return (first_step + step) * BOX_COLUMNS;
    }
};

/* Sixteen threads finish a row, two fours each. The rows are dealt out among the cluster's blocks,
 * and a thread takes BATCH of them at a time. */
template <st_dtype TYPE, Epilogue::Kind KIND, int ROWS> struct Finisher {
    /* A gated matrix is wide enough to be seldom split, so its blocks have every row to finish. */
    static constexpr int BATCH = KIND == Epilogue::GATED    ? ST_MIN(ST_CEIL_DIV(ROWS, 16), 4)
                                 : KIND == Epilogue::LOGITS ? 1
                                                            : ST_CEIL_DIV(ROWS, 64);
    /* As many loads as the registers hold. */
    static constexpr int SPLITS_AT_ONCE = (KIND == Epilogue::ADD ? 6 : 4) / BATCH;
    static constexpr int ROWS_AT_ONCE = CONSUMERS / 16;

    const Epilogue &epilogue;
    const Share &share;
    uint32_t top, rows, first_row;         /* the block has the rows from `top` up to `rows` */
    uint32_t dim, columns[2], features[2]; /* of the two fours: in a head, the tile, the matrix */
    struct Piece {
        float4 fours[2];
        float squares;
        uint2 residual[2];
        Row place;
    } pieces[BATCH];

    __device__ Finisher(const Epilogue &of, const Share &block, uint32_t end, uint32_t start = 0)
        : epilogue(of), share(block), top(start), rows(end),
          first_row(top + threadIdx.x / 16 * share.splits + share.split) {
        uint32_t apart = narrow_heads() ? HALF / 2 : HALF, pair = threadIdx.x % 16 * 4;
        dim = pair & (apart - 1);
        columns[0] = 2 * pair - dim;
        columns[1] = columns[0] + apart;
        features[0] = share.features[0] + columns[0];
        features[1] = narrow_heads() ? features[0] + apart : share.features[1] + columns[0];
        fetch();
    }

    __device__ bool narrow_heads() const {
        return KIND == Epilogue::QKV && epilogue.cache.head_dim == HALF;
    }

    __device__ uint32_t row(int i) const {
        return first_row + i * ROWS_AT_ONCE * share.splits;
    }

    __device__ uint16_t *out(int i, int four) const {
        return static_cast<uint16_t *>(epilogue.out) + size_t{row(i)} * epilogue.width +
               features[four];
    }

    __device__ void fetch() {
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            Piece &piece = pieces[i] = {};
            if (row(i) >= rows)
                continue;
            if constexpr (KIND == Epilogue::QKV) {
                piece.place = epilogue.rows[row(i)];
            } else if constexpr (KIND == Epilogue::ADD) {
#pragma unroll
                for (int four = 0; four < 2; four++)
                    if (features[four] < epilogue.width)
                        piece.residual[four] = *reinterpret_cast<const uint2 *>(out(i, four));
            }
        }
    }

    __device__ void add_parts(const PartialRow *partials, uint32_t first_split) {
        Piece parts[SPLITS_AT_ONCE][BATCH] = {};
#pragma unroll
        for (uint32_t n = 0; n < SPLITS_AT_ONCE * BATCH; n++) {
            uint32_t split = first_split + n / BATCH, i = n % BATCH;
            if (split >= share.splits || row(i) >= rows)
                continue;
            const float *from = in_block(partials[row(i) - top], split);
            Piece &part = parts[n / BATCH][i];
            part.fours[0] = load4(from + columns[0]);
            part.fours[1] = load4(from + columns[1]);
            if (KIND != Epilogue::ADD && epilogue.scaled)
                part.squares = from[SQUARES];
        }
#pragma unroll
        for (uint32_t n = 0; n < SPLITS_AT_ONCE * BATCH; n++) {
            Piece &piece = pieces[n % BATCH], &part = parts[n / BATCH][n % BATCH];
            piece.fours[0] = piece.fours[0] + part.fours[0];
            piece.fours[1] = piece.fours[1] + part.fours[1];
            piece.squares += part.squares;
        }
    }

    __device__ uint32_t head() const {
        return narrow_heads() ? features[0] / HALF : share.tile;
    }

    __device__ bool has_head_norm() const {
        return KIND == Epilogue::QKV && ROWS <= HEAD_NORM_ROWS && epilogue.head_gains &&
               head() < epilogue.heads + epilogue.cache.kv_heads;
    }

    /* The lanes that hold one head of one row call this together. */
    __device__ void normalize_head(float4 (&fours)[2], const float4 (&gains)[2]) const {
        int lanes = epilogue.cache.head_dim / 8;
        float4 both = fours[0] * fours[0] + fours[1] * fours[1];
        float squares = both.x + both.y + both.z + both.w;
        for (int mask = lanes / 2; mask > 0; mask /= 2)
            squares +=
                __shfl_xor_sync(~0U >> (WARP - lanes) << (lane_index() & -lanes), squares, mask);
        float factor = norm_factor(squares, epilogue.cache.head_dim, epilogue.epsilon);
        fours[0] = fours[0] * factor * gains[0];
        fours[1] = fours[1] * factor * gains[1];
    }

    __device__ void write(int i, Rotation rotation, const float4 (&gains)[2]) const {
        const Piece &piece = pieces[i];
        float factor =
            KIND != Epilogue::ADD && epilogue.scaled
                ? norm_factor(piece.squares, epilogue.inputs, epilogue.epsilon) * epilogue.unscale
                : 1;
        float4 fours[] = {with_bias(epilogue, piece.fours[0] * factor, features[0]),
                          with_bias(epilogue, piece.fours[1] * factor, features[1])};
        if constexpr (KIND == Epilogue::QKV) {
            if (has_head_norm())
                normalize_head(fours, gains);
            Head to = find_head(epilogue, row(i), piece.place, head());
            if (row(i) < rows && to.to)
                finish_head<TYPE>(epilogue, to, rotation, dim, fours[0], fours[1]);
        } else if constexpr (KIND == Epilogue::GATED) {
            if (row(i) < rows && features[0] < epilogue.width)
                finish_gated<TYPE>(epilogue, epilogue.gate, row(i), features[0], fours[0],
                                   fours[1]);
        } else {
#pragma unroll
            for (int four = 0; four < 2; four++) {
                if (row(i) >= rows || features[four] >= epilogue.width)
                    continue;
                if constexpr (KIND == Epilogue::ADD)
                    store4<TYPE>(out(i, four), unpack4<TYPE>(piece.residual[four]) + fours[four]);
                else if (epilogue.kind == Epilogue::ACTIVATED)
                    finish_activated<TYPE>(epilogue, row(i), features[four], fours[four]);
                else
                    finish_logits(epilogue, row(i), features[four], fours[four]);
            }
        }
    }

    __device__ void run(const PartialRow *partials) {
        float4 gains[2] = {};
        if (has_head_norm()) {
            uint32_t width = epilogue.cache.head_dim;
            const float *own = epilogue.head_gains + (head() < epilogue.heads ? 0 : width) + dim;
            gains[0] = load4(own), gains[1] = load4(own + width / 2);
        }
        while (first_row < rows) {
            Rotation rotations[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH && KIND == Epilogue::QKV; i++)
                rotations[i] = load_rotation(epilogue, pieces[i].place, dim);
#pragma unroll 1
            for (uint32_t split = 0; split < share.splits; split += SPLITS_AT_ONCE)
                add_parts(partials, split);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                write(i, rotations[i], gains);
            first_row = row(BATCH);
            fetch();
        }
    }
};

} // namespace st::sm90::few_row
