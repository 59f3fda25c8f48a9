/* Descriptors for the copy engine (TMA), over 16-bit elements. */
#pragma once

#include <cuda.h>
#include <initializer_list>

#include "kernels/cuda/runtime/device.h"

namespace st::sm90 {

/* Every box is this wide, and lands as rows of 128 bytes with the 128-byte swizzle. */
constexpr int BOX_COLUMNS = 64, BOX_ROW_BYTES = 128;

struct Axis {
    uint64_t size, stride; /* in elements */
    uint32_t box;
};

/* `axes` are those outside the columns, innermost first. What lies beyond a size reads as zero. */
CUtensorMap tensor_map(Device *device, const void *base, uint64_t columns,
                       std::initializer_list<Axis> axes);

/* The same, but L2 fetches 128 bytes at a time and not 256. On an H100 that makes the experts'
 * persistent blocks 1% faster, and a dense model's step up to 5% slower. */
CUtensorMap streaming_map(Device *device, const void *base, uint64_t columns, Axis rows);

/* From a view's start to the end of its last pair. Other groups' pairs may lie between its own. */
inline uint64_t cache_bytes(const st_kv_cache &cache) {
    return st_kv_pair_offset(&cache, cache.blocks - 1, cache.layers - 1, cache.kv_heads - 1) +
           st_kv_pair_bytes(&cache);
}

/* The pool as one matrix, of a row for each token's key or value in each head. */
inline uint64_t cache_rows(const st_kv_cache &cache) {
    return cache_bytes(cache) / sizeof(uint16_t) / cache.head_dim;
}

} // namespace st::sm90
