#include "scheduler/block_pool.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

struct st_block_pool {
    uint32_t total, free_count;
    uint32_t *free_blocks; /* a stack, so that a light load touches few pages */
    uint32_t *references;
};

st_block_pool *st_block_pool_create(uint32_t blocks) {
    st_block_pool *pool = st_alloc(1, sizeof *pool);
    pool->total = pool->free_count = blocks;
    pool->free_blocks = st_alloc(blocks, sizeof *pool->free_blocks);
    pool->references = st_alloc(blocks, sizeof *pool->references);
    for (uint32_t i = 0; i < blocks; i++)
        pool->free_blocks[i] = blocks - 1 - i;
    return pool;
}

void st_block_pool_free(st_block_pool *pool) {
    free(pool->free_blocks);
    free(pool->references);
    free(pool);
}

uint32_t st_block_pool_available(const st_block_pool *pool) {
    return pool->free_count;
}

uint32_t st_block_pool_used(const st_block_pool *pool) {
    return pool->total - pool->free_count;
}

bool st_block_pool_take(st_block_pool *pool, uint32_t count, uint32_t *blocks) {
    if (count > pool->free_count)
        return false;
    for (uint32_t i = 0; i < count; i++) {
        blocks[i] = pool->free_blocks[--pool->free_count];
        pool->references[blocks[i]] = 1;
    }
    return true;
}

void st_block_pool_retain(st_block_pool *pool, const uint32_t *blocks, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        ST_ASSERT(blocks[i] < pool->total && pool->references[blocks[i]] > 0);
        pool->references[blocks[i]]++;
    }
}

void st_block_pool_release(st_block_pool *pool, const uint32_t *blocks, uint32_t count) {
    for (uint32_t i = count; i-- > 0;) {
        ST_ASSERT(blocks[i] < pool->total && pool->references[blocks[i]] > 0);
        if (--pool->references[blocks[i]] == 0)
            pool->free_blocks[pool->free_count++] = blocks[i];
    }
}
