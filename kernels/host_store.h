/* The memory of the host tier: room for KV blocks outside the pool, pinned where the device is a
 * GPU. Copies block, so they are made on a thread of their own; they never touch the device's
 * queue. A stored block is its layers one after another, each as it lies in the pool. */
#pragma once

#include "base/error.h"
#include "kernels/kv_cache.h"

typedef struct st_device st_device;
typedef struct st_host_store st_host_store;

typedef struct {
    /* It keeps `cache`, in which a layer of one block must be contiguous. */
    st_host_store *(*create)(st_device *device, const st_kv_cache *cache, uint32_t blocks,
                             st_error *error);
    void (*free)(st_host_store *store);

    /* Copies blocks that no unfinished step writes to the store's `places`, or back from them. */
    bool (*copy)(st_host_store *store, bool saving, const uint32_t *blocks, const uint32_t *places,
                 uint32_t count, st_error *error);
} st_host_store_calls;
