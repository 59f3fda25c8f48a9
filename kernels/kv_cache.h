/* Where keys and values lie in a worker's pool. A tile is [block_tokens][head_dim] for one block,
 * layer and KV head, and its value tile follows its key tile. */
#pragma once

#include <stdint.h>

#include "base/random.h"

typedef struct {
    void *data; /* device memory, in 16-bit elements */
    uint32_t blocks, block_tokens, layers, kv_heads, head_dim;
    uint64_t block_stride, layer_stride, head_stride; /* in elements; multiples of a tile */
} st_kv_cache;

/* A layout with no memory yet. A layer's blocks lie together, so that one attention call stays
 * within 1 / layers of the pool's pages. */
static inline st_kv_cache st_kv_cache_layout(uint32_t blocks, uint32_t block_tokens,
                                             uint32_t layers, uint32_t kv_heads,
                                             uint32_t head_dim) {
    uint64_t head = 2ULL * block_tokens * head_dim, block = head * kv_heads;
    st_kv_cache cache = {0,        blocks, block_tokens,   layers, kv_heads,
                         head_dim, block,  block * blocks, head};
    return cache;
}

ST_HOST_DEVICE uint64_t st_kv_tile_elements(const st_kv_cache *cache) {
    return (uint64_t)cache->block_tokens * cache->head_dim;
}

/* Keys and values of one block in every layer. */
ST_HOST_DEVICE uint64_t st_kv_block_bytes(const st_kv_cache *cache) {
    return st_kv_tile_elements(cache) * 2 * cache->kv_heads * cache->layers * sizeof(uint16_t);
}

/* In elements from `data`. */
ST_HOST_DEVICE uint64_t st_kv_key_offset(const st_kv_cache *cache, uint32_t block, uint32_t layer,
                                         uint32_t head) {
    return block * cache->block_stride + layer * cache->layer_stride + head * cache->head_stride;
}
