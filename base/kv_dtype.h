/* The number types of the KV cache, and the scales of the FP8 one.
 *
 * In FP8, one token's key or value in one head is `head_dim` E4M3 codes and an exponent byte:
 *
 *     value = code × 2^(exponent / 4 − 20) × (1 + exponent % 4 / 4) × the layer's factor
 *
 * So the exponent counts quarters. It depends on that token alone, and clips nothing. A key often
 * has one element far above the rest, whose rounding counts most, so the quarter is the one that
 * rounds the largest element best. Kernels can still expand the codes to 16 bits exactly. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/random.h"

typedef enum { ST_KV_16_BITS, ST_KV_FP8 } st_kv_dtype;

/* The bytes of one token's key and value in one head. */
ST_HOST_DEVICE uint32_t st_kv_token_bytes(st_kv_dtype dtype, uint32_t head_dim) {
    return dtype == ST_KV_FP8 ? 2 * (head_dim + 1) : 4 * head_dim;
}

/* The range that both 16-bit types can expand. The most holds values up to 2.4e14. */
enum { ST_KV_LEAST_POWER = -20, ST_KV_MOST_EXPONENT = 239, ST_KV_NAN_EXPONENT = 255 };

/* A layer's scale for its keys or for its values. */
typedef struct {
    float factor; /* in [1, 2) */
    uint32_t least_exponent;
} st_kv_scale;

/* With a checkpoint's scale, every token uses that scale unless it would be clipped.
 * With 0, each token has a scale of its own. */
static inline st_kv_scale st_kv_scale_of(float checkpoint_scale) {
    st_kv_scale scale = {1, 0};
    int exponent = 0;
    if (checkpoint_scale > 0) {
        scale.factor = 2 * frexpf(checkpoint_scale, &exponent);
        if (exponent - 1 > ST_KV_LEAST_POWER)
            scale.least_exponent = 4 * (uint32_t)(exponent - 1 - ST_KV_LEAST_POWER);
    }
    return scale;
}

ST_HOST_DEVICE float st_kv_quarter_inverse(uint32_t quarter) {
    return quarter & 2 ? (quarter & 1 ? 1 / 1.75F : 1 / 1.5F) : (quarter & 1 ? 1 / 1.25F : 1);
}

/* The least whole exponent that clips no magnitude up to the one with these bits; or one below 0.
 */
ST_HOST_DEVICE int32_t st_kv_whole_exponent(uint32_t largest) {
    /* The largest code is 1.75 × 2^8, so a mantissa above 1.75 carries into the exponent. */
    return 4 * ((int32_t)((largest + 0x1FFFFF) >> 23) - 127 - 8 - ST_KV_LEAST_POWER);
}

/* `largest` is the bits of the head's largest magnitude, once it is divided by the factor. */
ST_HOST_DEVICE uint32_t st_kv_exponent(st_kv_scale scale, uint32_t largest) {
    int32_t least = (int32_t)scale.least_exponent;
    bool clips = st_kv_whole_exponent(largest) > least;
    uint32_t best = UINT32_MAX, exponent = scale.least_exponent;
    float magnitude;
    memcpy(&magnitude, &largest, sizeof magnitude);
    for (uint32_t quarter = 0; quarter < 4; quarter++) {
        float divided = magnitude * st_kv_quarter_inverse(quarter);
        uint32_t bits;
        memcpy(&bits, &divided, sizeof bits);
        uint32_t below = bits << 12, off = below >> 31 ? -below : below; /* from a code */
        int32_t whole = st_kv_whole_exponent(bits);
        if (clips && off < best) {
            best = off;
            exponent = (uint32_t)(whole > least ? whole : least) + quarter;
        }
    }
    return exponent > ST_KV_MOST_EXPONENT ? (uint32_t)ST_KV_NAN_EXPONENT : exponent;
}

/* What turns values into their codes, once they are divided by the factor. */
ST_HOST_DEVICE float st_kv_inverse_scale(uint32_t exponent) {
    uint32_t bits = (127 - ST_KV_LEAST_POWER - exponent / 4) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return power * st_kv_quarter_inverse(exponent % 4);
}
