/* A worker's KV blocks: which are free, and how many references each of the others has. It deals in
 * ids; the memory belongs to the engine. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct st_block_pool st_block_pool;

st_block_pool *st_block_pool_create(uint32_t blocks);
void st_block_pool_free(st_block_pool *pool);

/* How many blocks could be taken now, and how many have a reference. */
uint32_t st_block_pool_available(const st_block_pool *pool);
uint32_t st_block_pool_used(const st_block_pool *pool);

/* Takes `count` blocks, with one reference each. All or nothing: returns false and changes nothing
 * when too few can be had. */
bool st_block_pool_take(st_block_pool *pool, uint32_t count, uint32_t *blocks);

/* Adds a reference to each, or drops one. A block is free again when its last is dropped. */
void st_block_pool_retain(st_block_pool *pool, const uint32_t *blocks, uint32_t count);
void st_block_pool_release(st_block_pool *pool, const uint32_t *blocks, uint32_t count);
