/* Finishing a projection. A row's features are taken as pairs of fours: a rotation couples the two
 * halves of a head, and a gate couples the two halves of the matrix. The finish_
 * functions take them with the norm's factor and the bias applied. */
#pragma once

#include <cuda_fp8.h>

#include "kernels/cuda/element.cuh"
#include "kernels/cuda/gemm/epilogue.h"
#include "kernels/cuda/warp.cuh"

namespace st {

__device__ inline float norm_factor(float squares, uint32_t width, float epsilon) {
    return rsqrtf(__fdividef(squares, static_cast<float>(width)) + epsilon);
}

__device__ inline float4 with_bias(const Epilogue &epilogue, float4 products, uint32_t feature) {
    return epilogue.bias && feature < epilogue.features ? products + load4(epilogue.bias + feature)
                                                        : products;
}

__device__ inline float sigmoid(float x) {
    return fast_reciprocal(1.0F + fast_exp2(x * -static_cast<float>(M_LOG2E)));
}

/* Comparisons pass NaN on, where fminf would not. */
__device__ inline float gated(st_gate kind, float gate, float up) {
    if (kind == ST_GATE_SILU)
        return gate * sigmoid(gate) * up;
    gate = gate > ST_GATE_LIMIT ? ST_GATE_LIMIT : gate;
    up = fabsf(up) > ST_GATE_LIMIT ? copysignf(ST_GATE_LIMIT, up) : up;
    return gate * sigmoid(ST_GATE_SLOPE * gate) * (up + 1);
}

__device__ inline float activate(st_activation activation, float x) {
    if (activation == ST_ACTIVATION_RELU)
        return x < 0 ? 0 : x; // Unlike fmaxf, this passes NaN on.
    if (activation == ST_ACTIVATION_GELU)
        return 0.5F * x * (1.0F + erff(x * static_cast<float>(M_SQRT1_2)));
    if (activation == ST_ACTIVATION_GELU_TANH)
        return 0.5F * x * (1.0F + tanhf(0.7978845608F * (x + 0.044715F * x * x * x)));
    return x;
}

struct Rotation {
    float4 cosine, sine;
};

__device__ inline Rotation load_rotation(const Epilogue &epilogue, Row place, uint32_t dim) {
    uint32_t width = epilogue.rotated_dims;
    const float *row = epilogue.rotations + size_t{place.position} * width;
    return {load4(row + dim), load4(row + width / 2 + dim)};
}

__device__ inline void rotate(float4 &low, float4 &high, Rotation rotation) {
    float4 turned = low * rotation.cosine - high * rotation.sine;
    high = high * rotation.cosine + low * rotation.sine;
    low = turned;
}

/* One row's query, key or value head. */
struct Head {
    char *to; /* null if it goes nowhere */
    bool rotated;
    uint32_t to_exponent; /* the bytes from `to` to its exponent, or 0 if it is stored in 16 bits */
};

__device__ inline Head find_head(const Epilogue &epilogue, uint32_t row, Row place, uint32_t head) {
    const st_kv_cache &cache = epilogue.cache;
    uint32_t feature = head * cache.head_dim, kv_head = head - epilogue.heads;
    if (head < epilogue.heads)
        return {static_cast<char *>(epilogue.out) + (size_t{row} * epilogue.width + feature) * 2,
                true, 0};
    if (place.block < 0 || feature >= epilogue.features)
        return {};
    st_kv_part part = kv_head < cache.kv_heads ? ST_KV_KEY : ST_KV_VALUE;
    uint64_t pair =
        st_kv_pair_offset(&cache, place.block, epilogue.layer, kv_head - part * cache.kv_heads);
    uint32_t within = st_kv_row_offset(&cache, part, place.offset);
    return {static_cast<char *>(cache.data) + pair + within, part == ST_KV_KEY,
            cache.dtype == ST_KV_FP8 ? st_kv_exponent_offset(&cache, part, place.offset) - within
                                     : 0};
}

/* As bits, whose order puts NaN above all else. */
__device__ inline uint32_t largest_magnitude(float4 v) {
    return max(max(__float_as_uint(v.x) << 1, __float_as_uint(v.y) << 1),
               max(__float_as_uint(v.z) << 1, __float_as_uint(v.w) << 1)) >>
           1;
}

__device__ inline uint32_t kv_codes(float4 v) {
    return __nv_cvt_float2_to_fp8x2({v.x, v.y}, __NV_SATFINITE, __NV_E4M3) |
           uint32_t{__nv_cvt_float2_to_fp8x2({v.z, v.w}, __NV_SATFINITE, __NV_E4M3)} << 16;
}

/* The one place where a head is stored, in whichever type its place has. The head's values are
 * spread over an aligned group of `lanes` lanes, which all call this, and `fours[i]` is at
 * `dim + i × stride`. For an FP8 cache `lanes` is a power of two, and lanes that the head does not
 * fill bring zeros and are not `real`. */
template <st_dtype TYPE, int COUNT>
__device__ inline void store_head(const Epilogue &epilogue, const Head &head, int lanes,
                                  uint32_t dim, uint32_t stride, const float4 *fours,
                                  bool real = true) {
    if (!head.to_exponent) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (real)
                store4<TYPE>(reinterpret_cast<uint16_t *>(head.to) + dim + i * stride, fours[i]);
        return;
    }
    bool key = head.rotated;
    float inverse =
        key ? epilogue.kv_inverse_factors[ST_KV_KEY] : epilogue.kv_inverse_factors[ST_KV_VALUE];
    uint32_t least =
        key ? epilogue.kv_least_exponents[ST_KV_KEY] : epilogue.kv_least_exponents[ST_KV_VALUE];
    uint32_t largest = 0, group = ~0U >> (WARP - lanes) << (lane_index() & -lanes);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        largest = max(largest, largest_magnitude(fours[i] * inverse));
    for (int mask = lanes / 2; mask > 0; mask /= 2)
        largest = max(largest, __shfl_xor_sync(group, largest, mask));
    uint32_t exponent = st_kv_exponent({1, least}, largest);
    bool finite = exponent != ST_KV_NAN_EXPONENT;
    inverse *= st_kv_inverse_scale(exponent);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if (real)
            *reinterpret_cast<uint32_t *>(head.to + dim + i * stride) =
                finite ? kv_codes(fours[i] * inverse) : 0;
    if (dim == 0)
        head.to[head.to_exponent] = static_cast<char>(exponent);
}

/* For a head that is rotated whole, and spread in order over head_dim / 8 neighbouring lanes. `low`
 * is at `dim` in the head's first half, and `high` in its second. */
template <st_dtype TYPE>
__device__ inline void finish_head(const Epilogue &epilogue, const Head &head, Rotation rotation,
                                   uint32_t dim, float4 low, float4 high) {
    uint32_t half = epilogue.cache.head_dim / 2;
    if (head.rotated)
        rotate(low, high, rotation);
    const float4 fours[] = {low, high};
    store_head<TYPE, 2>(epilogue, head, half / 4, dim, half, fours);
}

template <st_dtype TYPE>
__device__ inline void finish_qkv(const Epilogue &epilogue, uint32_t row, uint32_t head,
                                  uint32_t dim, float4 low, float4 high) {
    Row place = epilogue.rows[row];
    Head found = find_head(epilogue, row, place, head);
    if (found.to)
        finish_head<TYPE>(epilogue, found, load_rotation(epilogue, place, dim), dim, low, high);
}

template <st_dtype TYPE>
__device__ inline void finish_gated(const Epilogue &epilogue, st_gate kind, uint32_t row,
                                    uint32_t feature, float4 gate, float4 up) {
    auto four = [&](st_gate known) {
        return float4{gated(known, gate.x, up.x), gated(known, gate.y, up.y),
                      gated(known, gate.z, up.z), gated(known, gate.w, up.w)};
    };
    store4<TYPE>(static_cast<uint16_t *>(epilogue.out) + size_t{row} * epilogue.width + feature,
                 kind == ST_GATE_SILU ? four(ST_GATE_SILU) : four(kind));
}

template <st_dtype TYPE>
__device__ inline void finish_activated(const Epilogue &epilogue, uint32_t row, uint32_t feature,
                                        float4 v) {
    st_activation f = epilogue.activation;
    if (feature < epilogue.width)
        store4<TYPE>(static_cast<uint16_t *>(epilogue.out) + size_t{row} * epilogue.width + feature,
                     {activate(f, v.x), activate(f, v.y), activate(f, v.z), activate(f, v.w)});
}

/* The vocabulary may end anywhere, and then leaves rows unaligned. */
__device__ inline void finish_logits(const Epilogue &epilogue, uint32_t row, uint32_t feature,
                                     float4 four) {
    float *to = static_cast<float *>(epilogue.out) + size_t{row} * epilogue.width + feature;
    if (epilogue.width % 4 == 0 && feature < epilogue.width) {
        *reinterpret_cast<float4 *>(to) = four;
        return;
    }
    const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        if (feature + i < epilogue.width)
            to[i] = values[i];
}

} // namespace st
