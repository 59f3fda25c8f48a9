#include "kernels/cpu/kv_rows.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

static uint8_t *find_pair(const st_cpu_kv_rows *rows, uint32_t position) {
    const st_kv_cache *cache = rows->cache;
    const st_cpu_sequence *sequence = rows->sequence;
    uint32_t table = sequence->first_block + rows->attention->lane * sequence->lane_stride;
    uint32_t block = rows->step->blocks[table + position / cache->block_tokens];
    ST_ASSERT(block < cache->blocks);
    return (uint8_t *)cache->data +
           st_kv_pair_offset(cache, block, rows->attention->layer, rows->head);
}

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Rounds to nearest, ties to even. The magnitude rounds to at most 448. */
static uint8_t e4m3_code(float value) {
    uint32_t sign = bits_of(value) >> 24 & 0x80, bits = bits_of(fabsf(value));
    if (fabsf(value) < 0x1p-6F) /* Subnormal codes count steps of 2^-9, as floats do from 2^14. */
        return (uint8_t)(sign | (bits_of(fabsf(value) + 0x1p14F) & 0xF));
    return (uint8_t)(sign | (((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)));
}

/* Gives the row's exponent. */
static uint8_t quantize(uint8_t *codes, const float *row, uint32_t width, st_kv_scale scale) {
    float inverse = 1 / scale.factor;
    uint32_t largest = 0;
    for (uint32_t i = 0; i < width; i++)
        largest = ST_MAX(largest, bits_of(fabsf(row[i] * inverse)));
    uint32_t exponent = st_kv_exponent(scale, largest);
    inverse *= st_kv_inverse_scale(exponent);
    for (uint32_t i = 0; i < width; i++)
        codes[i] = exponent == ST_KV_NAN_EXPONENT ? 0 : e4m3_code(row[i] * inverse);
    return (uint8_t)exponent;
}

void st_cpu_kv_store(const st_cpu_kv_rows *rows, uint32_t position, const float *row) {
    const st_kv_cache *cache = rows->cache;
    const st_cpu_device *device = rows->step->device;
    uint32_t token = position % cache->block_tokens;
    uint8_t *pair = find_pair(rows, position);
    void *to = pair + st_kv_row_offset(cache, rows->part, token);
    if (cache->dtype == ST_KV_FP8)
        pair[st_kv_exponent_offset(cache, rows->part, token)] = quantize(
            to, row, cache->head_dim, st_kv_scale_of(rows->attention->kv_scales[rows->part]));
    else
        device->simd->narrow(device->base.dtype, to, row, cache->head_dim);
}

void st_cpu_kv_load(const st_cpu_kv_rows *rows, float *to, uint32_t first, uint32_t end) {
    const st_kv_cache *cache = rows->cache;
    const st_cpu_device *device = rows->step->device;
    size_t width = st_cpu_head_width(rows->step, cache->head_dim);
    for (uint32_t position = first, run; position < end; position += run, to += run * width) {
        uint32_t token = position % cache->block_tokens;
        run = ST_MIN(end - position, cache->block_tokens - token);
        const uint8_t *pair = find_pair(rows, position);
        const void *from = pair + st_kv_row_offset(cache, rows->part, token);
        if (cache->dtype == ST_KV_FP8)
            device->simd->widen_kv(to, width, from,
                                   pair + st_kv_exponent_offset(cache, rows->part, token),
                                   st_kv_scale_of(rows->attention->kv_scales[rows->part]).factor,
                                   run, cache->head_dim);
        else
            device->simd->widen(device->base.dtype, to, width, from, run, cache->head_dim);
    }
}
