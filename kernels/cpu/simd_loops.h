/* The loops of simd.h, on the compiler's vector types. The file that includes this defines:
 *
 *   LANES, TILE_ROWS   floats in a vector; rows of a product whose sums fit in registers
 *   TARGET, INLINE     the attributes of a function, and of one that must be inlined
 *   floats, words      vectors of float and of uint32_t
 *   splat, fused       one value in every lane; a * b + c
 *   load_fp16, load_bf16, store_fp16, store_low_halves
 *   widen_fp16_pair    two vectors from the fp16 numbers that fill one
 *   sum_each           the sums of LANES vectors, one in each lane */
#pragma once

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/cpu/simd.h"

/* A loop of constant length over values that must stay in registers. */
#define UNROLL(index, count)                                                                       \
    _Pragma("GCC unroll 16") for (size_t index = 0; (index) < (count); (index)++)

enum {
    PANEL = 2 * LANES,
    /* One row reads this many distant panels at once: a core draws more from memory through several
     * long streams than through one, and the sums do not wait on each other. */
    STREAMS = 4,
    PREFETCH_ELEMENTS = 512,
};

INLINE floats load(const float *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, floats value) {
    memcpy(to, &value, sizeof value);
}

INLINE floats choose(words mask, floats set, floats clear) {
    return (floats)((mask & (words)set) | (~mask & (words)clear));
}

INLINE float sum_lanes(floats value) {
    float sum = 0;
    UNROLL (lane, LANES)
        sum += value[lane];
    return sum;
}

/* Within 2 units in the last place. It is 0 below e^-80, stops at e^88 and keeps NaN. */
INLINE floats exponential(floats x) {
    const float rounder = 0x1.8p23F, ln2_high = 0x1.62e4p-1F, ln2_low = 0x1.7f7d1cp-20F;
    x = choose((words)(x > 88.0F), splat(88.0F), x);
    floats shifted = fused(x, splat((float)M_LOG2E), splat(rounder)), twos = shifted - rounder;
    floats rest = fused(twos, splat(-ln2_low), fused(twos, splat(-ln2_high), x));
    static const float TAYLOR[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    floats series = splat(1.0F / 5040);
    UNROLL (i, ST_COUNT(TAYLOR)) {
        series = fused(series, rest, splat(TAYLOR[i]));
    }
    floats power = (floats)(((words)shifted + 127) << 23);
    return choose((words)(x < -80.0F), splat(0), series * power);
}

/* These two touch no more than `left` 16-bit values. */
INLINE floats load_halves(st_dtype dtype, const uint16_t *from, uint32_t left) {
    if (left >= LANES)
        return dtype == ST_DTYPE_BF16 ? load_bf16(from) : load_fp16(from);
    uint16_t tail[LANES] = {0};
    memcpy(tail, from, left * sizeof *from);
    return dtype == ST_DTYPE_BF16 ? load_bf16(tail) : load_fp16(tail);
}

INLINE void store_halves(st_dtype dtype, uint16_t *to, floats value, uint32_t left) {
    uint16_t tail[LANES], *whole = left >= LANES ? to : tail;
    if (dtype == ST_DTYPE_BF16) {
        words bits = (words)value, nan = (words)((bits & 0x7FFFFFFF) > 0x7F800000);
        words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        store_low_halves(whole, (rounded & ~nan) | (nan & 0x7FC0));
    } else {
        store_fp16(whole, value);
    }
    if (left < LANES)
        memcpy(to, tail, left * sizeof *to);
}

INLINE void widen_rows(st_dtype dtype, float *to, size_t to_stride, const uint16_t *from,
                       size_t rows, size_t width) {
    for (size_t row = 0; row < rows; row++, to += to_stride, from += width) {
        size_t i = 0;
        for (; i + 4 * LANES <= width; i += 4 * LANES) {
            __builtin_prefetch(from + i + 2 * PREFETCH_ELEMENTS);
            UNROLL (j, 4)
                store(to + i + j * LANES, load_halves(dtype, from + i + j * LANES, LANES));
        }
        for (; i < width; i += LANES)
            store(to + i, load_halves(dtype, from + i, width - i));
    }
}

TARGET void widen(st_dtype dtype, float *to, size_t to_stride, const uint16_t *from, uint32_t rows,
                  uint32_t width) {
    if (dtype == ST_DTYPE_BF16)
        widen_rows(ST_DTYPE_BF16, to, to_stride, from, rows, width);
    else
        widen_rows(ST_DTYPE_FP16, to, to_stride, from, rows, width);
}

/* An E4M3 code's bits, moved to their places in fp16, are 2^-8 of its value. */
INLINE floats load_kv_codes(const uint8_t *from) {
    int8_t __attribute__((vector_size(LANES))) codes;
    typedef uint16_t wide __attribute__((vector_size(2 * LANES)));
    memcpy(&codes, from, sizeof codes);
    wide moved = __builtin_convertvector(codes, wide) << 7 & 0xBF80;
    uint16_t bits[LANES];
    memcpy(bits, &moved, sizeof bits);
    return load_fp16(bits);
}

TARGET void widen_kv(float *to, size_t to_stride, const uint8_t *codes, const uint8_t *exponents,
                     float factor, uint32_t rows, uint32_t width) {
    for (size_t row = 0; row < rows; row++, to += to_stride, codes += width) {
        /* The exponent of NaN gives infinity here, and its codes are 0. */
        uint32_t exponent = exponents[2 * row];
        uint32_t bits = exponent > ST_KV_MOST_EXPONENT
                            ? 0xFFU << 23
                            : (exponent + 4 * (127 + ST_KV_LEAST_POWER)) << 21;
        floats scale = (floats)((words){0} + bits) * (256 * factor);
        __builtin_prefetch(codes + 4 * PREFETCH_ELEMENTS);
        size_t i = 0;
        for (; i + LANES <= width; i += LANES)
            store(to + i, load_kv_codes(codes + i) * scale);
        if (i < width) {
            uint8_t tail[LANES] = {0};
            memcpy(tail, codes + i, width - i);
            store(to + i, load_kv_codes(tail) * scale);
        }
    }
}

TARGET void narrow(st_dtype dtype, uint16_t *to, const float *from, uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES)
        store_halves(dtype, to + i, load(from + i), width - i);
}

TARGET void add(st_dtype dtype, uint16_t *x, const float *sums, uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES)
        store_halves(dtype, x + i, load_halves(dtype, x + i, width - i) + load(sums + i),
                     width - i);
}

TARGET void gate(st_dtype dtype, uint16_t *out, const float *gates, const float *up,
                 uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load(gates + i);
        store_halves(dtype, out + i, x / (1.0F + exponential(-x)) * load(up + i), width - i);
    }
}

INLINE floats at_most(floats x, float limit) {
    return choose((words)(x > limit), splat(limit), x);
}

INLINE floats activated(floats x, st_activation activation) {
    const float twice_root_of_2_over_pi = (float)(M_2_SQRTPI * M_SQRT2);
    if (activation == ST_ACTIVATION_RELU)
        return choose((words)(x < 0.0F), splat(0), x);
    if (activation == ST_ACTIVATION_GELU_TANH) /* (1 + tanh y) / 2 is 1 / (1 + e^-2y) */
        return x / (1.0F + exponential(-twice_root_of_2_over_pi * (x + 0.044715F * x * x * x)));
    for (size_t lane = 0; activation == ST_ACTIVATION_GELU && lane < LANES; lane++)
        x[lane] *= erfcf(x[lane] * (float)-M_SQRT1_2) / 2;
    return x;
}

TARGET void gate_in_place(st_gate kind, float *row, const float *up, uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load(row + i), y = load(up + i);
        float slope = 1;
        if (kind == ST_GATE_CLAMPED) {
            x = at_most(x, ST_GATE_LIMIT);
            y = 1.0F - at_most(-at_most(y, ST_GATE_LIMIT), ST_GATE_LIMIT);
            slope = ST_GATE_SLOPE;
        }
        x = kind == ST_GATE_GELU_TANH ? activated(x, ST_ACTIVATION_GELU_TANH)
                                      : x / (1.0F + exponential(-slope * x));
        store(row + i, x * y);
    }
}

TARGET void gate_by_sigmoid(float *x, const float *gates, uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES)
        store(x + i, load(x + i) / (1.0F + exponential(-load(gates + i))));
}

/* Infinity gives NaN, so that an overflow still fails the request. */
INLINE floats capped(floats x, float limit) {
    return limit - 2 * limit / (1.0F + exponential(x * (2 / limit))) + x * 0.0F;
}

TARGET void cap(float *x, float limit, uint32_t width) {
    uint32_t i = 0;
    for (; i + LANES <= width; i += LANES)
        store(x + i, capped(load(x + i), limit));
    floats tail = splat(0);
    memcpy(&tail, x + i, (width - i) * sizeof *x);
    tail = capped(tail, limit);
    memcpy(x + i, &tail, (width - i) * sizeof *x);
}

TARGET void add_weighted(float *sums, const float *row, float weight, uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES)
        store(sums + i, fused(splat(weight), load(row + i), load(sums + i)));
}

TARGET void activate(st_dtype dtype, uint16_t *out, const float *sums, st_activation activation,
                     uint32_t width) {
    for (uint32_t i = 0; i < width; i += LANES)
        store_halves(dtype, out + i, activated(load(sums + i), activation), width - i);
}

TARGET void normalize(float *row, const float *gain, float epsilon, uint32_t width) {
    floats squares = splat(0);
    for (uint32_t i = 0; i < width; i += LANES)
        squares = fused(load(row + i), load(row + i), squares);
    float scale = 1 / sqrtf(sum_lanes(squares) / (float)width + epsilon);
    for (uint32_t i = 0; i < width; i += LANES)
        store(row + i, load(row + i) * scale * load(gain + i));
}

/* Products. Lanes are outputs, so each output is one chain of sums along the depth. */

INLINE void load_panel_row(st_dtype dtype, floats pair[2], const uint16_t *from) {
    if (dtype == ST_DTYPE_BF16) {
        words both;
        memcpy(&both, from, sizeof both);
        pair[0] = (floats)(both << 16);
        pair[1] = (floats)(both & 0xFFFF0000);
    } else {
        pair[0] = load_fp16(from);
        pair[1] = load_fp16(from + LANES);
    }
}

typedef struct {
    size_t row, panel;
    size_t panel_step; /* between the panels that it takes at once */
    /* What to fetch meanwhile: from this far past its weights, and this much for each of depth. */
    size_t ahead, ahead_step;
} tile;

/* `dtype`, `rows` and `panels` are constants wherever this is inlined. */
INLINE void multiply_tile(st_dtype dtype, size_t rows, size_t panels, const st_cpu_product *product,
                          tile at) {
    const size_t depth = product->depth, in_stride = product->in_stride;
    const float *in = product->in + at.row * in_stride;
    const uint16_t *weights = product->weights + at.panel * depth * PANEL;
    floats sums[TILE_ROWS][2 * STREAMS];
    UNROLL (row, rows)
        UNROLL (i, 2 * panels)
            sums[row][i] =
                load(product->biases + (at.panel + i / 2 * at.panel_step) * PANEL + i % 2 * LANES);
    for (size_t k = 0; k < depth; k++) {
        UNROLL (panel, panels) {
            const uint16_t *stream = weights + panel * at.panel_step * depth * PANEL;
            floats pair[2];
            __builtin_prefetch(stream + at.ahead + k * at.ahead_step, 0, 2);
            load_panel_row(dtype, pair, stream + k * PANEL);
            UNROLL (row, rows) {
                floats x = splat(in[row * in_stride + k]);
                sums[row][2 * panel] = fused(x, pair[0], sums[row][2 * panel]);
                sums[row][2 * panel + 1] = fused(x, pair[1], sums[row][2 * panel + 1]);
            }
        }
    }
    UNROLL (row, rows) {
        float *out = product->out + (at.row + row) * product->out_stride;
        UNROLL (i, 2 * panels)
            store(out + (at.panel + i / 2 * at.panel_step) * PANEL + i % 2 * LANES, sums[row][i]);
    }
}

/* Takes as many of the panels from `first` as divide among the streams, and returns the next. */
INLINE size_t multiply_streams(st_dtype dtype, size_t rows, size_t streams,
                               const st_cpu_product *product, size_t first, size_t end) {
    size_t each = (end - first) / streams;
    for (size_t panel = first; panel < first + each; panel++)
        multiply_tile(dtype, rows, streams, product,
                      (tile){0, panel, each, PREFETCH_ELEMENTS, PANEL});
    return first + each * streams;
}

/* Each tile of rows fetches its share of the next panel, so that memory and arithmetic overlap. */
INLINE void multiply_panel(st_dtype dtype, const st_cpu_product *product, size_t panel) {
    size_t rows = product->rows, depth = product->depth;
    tile at = {0, panel, 0, depth * PANEL, ST_CEIL_DIV(PANEL, ST_CEIL_DIV(rows, TILE_ROWS))};
    for (; at.row + TILE_ROWS <= rows; at.row += TILE_ROWS) {
        multiply_tile(dtype, TILE_ROWS, 1, product, at);
        if (at.ahead < 2 * depth * PANEL)
            at.ahead += depth * at.ahead_step;
    }
    if (at.row + 4 <= rows) {
        multiply_tile(dtype, 4, 1, product, at);
        at.row += 4;
    }
    if (rows - at.row == 3)
        multiply_tile(dtype, 3, 1, product, at);
    else if (rows - at.row == 2)
        multiply_tile(dtype, 2, 1, product, at);
    else if (rows - at.row == 1)
        multiply_tile(dtype, 1, 1, product, at);
}

/* For one row or two. Returns the first panel that is left. */
INLINE size_t stream_panels(st_dtype dtype, const st_cpu_product *product, size_t end) {
    if (product->rows == 2)
        return multiply_streams(dtype, 2, STREAMS / 2, product, 0, end);
    size_t panel = multiply_streams(dtype, 1, STREAMS, product, 0, end);
    return multiply_streams(dtype, 1, STREAMS / 2, product, panel, end);
}

/* Inlined beside the tall tiles, this has gcc keep one of its sums in memory. */
TARGET __attribute__((noinline)) size_t multiply_few(st_dtype dtype, const st_cpu_product *product,
                                                     size_t end) {
    return dtype == ST_DTYPE_BF16 ? stream_panels(ST_DTYPE_BF16, product, end)
                                  : stream_panels(ST_DTYPE_FP16, product, end);
}

TARGET void multiply(st_dtype dtype, const st_cpu_product *product) {
    size_t end = product->strips * (ST_CPU_STRIP / PANEL);
    size_t first = product->rows <= 2 ? multiply_few(dtype, product, end) : 0;
    for (size_t panel = first; panel < end; panel++) {
        if (dtype == ST_DTYPE_BF16)
            multiply_panel(ST_DTYPE_BF16, product, panel);
        else
            multiply_panel(ST_DTYPE_FP16, product, panel);
    }
}

/* Attention. */

INLINE floats score_keys(const float *query, const float *keys, size_t width) {
    floats sums[LANES];
    UNROLL (key, LANES) {
        sums[key] = load(query) * load(keys + key * width);
    }
    for (size_t i = LANES; i < width; i += LANES) {
        floats part = load(query + i);
        UNROLL (key, LANES) {
            sums[key] = fused(part, load(keys + key * width + i), sums[key]);
        }
    }
    return sum_each(sums);
}

TARGET void take_keys(st_cpu_softmax *softmax, const float *keys, uint32_t count, uint32_t width) {
    float *scores = softmax->weights;
    for (size_t key = 0; key < count; key += LANES)
        store(scores + key, score_keys(softmax->query, keys + key * width, width));
    for (uint32_t key = count; key % LANES != 0; key++)
        scores[key] = -INFINITY;
    floats highs = splat(softmax->highest), totals = splat(0);
    for (uint32_t key = 0; key < count; key += LANES)
        highs = choose((words)(load(scores + key) > highs), load(scores + key), highs);
    float highest = highs[0];
    UNROLL (lane, LANES)
        highest = ST_MAX(highest, highs[lane]);
    for (uint32_t key = 0; key < count; key += LANES) {
        floats weights = exponential(load(scores + key) - highest);
        store(scores + key, weights);
        totals += weights;
    }
    softmax->fade = exponential(splat(softmax->highest - highest))[0];
    softmax->highest = highest;
    softmax->total = softmax->total * softmax->fade + sum_lanes(totals);
}

/* `vectors` is a constant wherever this is inlined. */
INLINE void add_values(size_t vectors, float *out, float fade, const float *weights,
                       const float *values, size_t count, size_t width) {
    floats sums[8];
    UNROLL (i, vectors)
        sums[i] = load(out + i * LANES) * fade;
    for (size_t key = 0; key < count; key++) {
        floats weight = splat(weights[key]);
        UNROLL (i, vectors) {
            sums[i] = fused(weight, load(values + key * width + i * LANES), sums[i]);
        }
    }
    UNROLL (i, vectors)
        store(out + i * LANES, sums[i]);
}

TARGET void take_values(st_cpu_softmax *softmax, const float *values, uint32_t count,
                        uint32_t width) {
    const float *weights = softmax->weights, fade = softmax->fade;
    uint32_t i = 0;
    for (; i + 8 * LANES <= width; i += 8 * LANES)
        add_values(8, softmax->sums + i, fade, weights, values + i, count, width);
    for (; i + 4 * LANES <= width; i += 4 * LANES)
        add_values(4, softmax->sums + i, fade, weights, values + i, count, width);
    for (; i < width; i += LANES)
        add_values(1, softmax->sums + i, fade, weights, values + i, count, width);
}

#define SIMD_TABLE(name, supported)                                                                \
    {                                                                                              \
        name, LANES, supported, widen, widen_kv, narrow, add, gate, activate, normalize, multiply, \
            multiply_quantized, gate_in_place, add_weighted, take_keys, take_values, convolve,     \
            delta_rule, gate_by_sigmoid, cap                                                       \
    }
