/* Counter-based random numbers: a value depends on its key and counter alone, so any thread or
 * device can draw it in any order. Not for secrets. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define ST_HOST_DEVICE static inline __host__ __device__
#else
#define ST_HOST_DEVICE static inline
#endif

/* The SplitMix64 stream that starts at `key`, at place `counter`. Chain calls to derive keys. */
ST_HOST_DEVICE uint64_t st_random_bits(uint64_t key, uint64_t counter) {
    uint64_t z = key + (counter + 1) * 0x9E3779B97F4A7C15ULL;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ULL;
    z = (z ^ z >> 27) * 0x94D049BB133111EBULL;
    return z ^ z >> 31;
}

/* Uniform in [-1, 1). */
ST_HOST_DEVICE float st_random_signed(uint64_t key, uint64_t counter) {
    return (float)(int32_t)(st_random_bits(key, counter) >> 40) / 8388608.0F - 1.0F;
}
