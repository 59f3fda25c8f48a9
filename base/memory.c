#include "base/memory.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *checked(void *memory, size_t count, size_t item_bytes) {
    if (memory)
        return memory;
    fprintf(stderr, "stserve: out of host memory, asking for %zu x %zu bytes\n", count, item_bytes);
    abort();
}

void *st_alloc(size_t count, size_t item_bytes) {
    return checked(calloc(ST_MAX(count, 1), ST_MAX(item_bytes, 1)), count, item_bytes);
}

void *st_copy(const void *items, size_t count, size_t item_bytes) {
    void *copy = st_alloc(count, item_bytes);
    return count ? memcpy(copy, items, count * item_bytes) : copy;
}

void *st_grow(void *items, size_t *capacity, size_t count, size_t item_bytes) {
    if (items && count <= *capacity)
        return items;
    size_t doubled = ST_MAX(*capacity * 2, 8);
    *capacity = ST_MAX(count, doubled);
    return checked(reallocarray(items, *capacity, item_bytes), *capacity, item_bytes);
}
