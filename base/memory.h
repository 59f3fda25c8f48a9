/* Host memory for things whose size is already bounded. Running out of it ends the process, so
 * callers have no failure path; weights and KV pools come from a device, which can refuse. */
#pragma once

#include <stddef.h>

#define ST_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define ST_MIN(a, b) ((a) < (b) ? (a) : (b))
#define ST_MAX(a, b) ((a) > (b) ? (a) : (b))
#define ST_CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ST_ROUND_UP(a, b) (ST_CEIL_DIV(a, b) * (b))

/* `count` zeroed items, never NULL. Release with free(). */
__attribute__((returns_nonnull)) void *st_alloc(size_t count, size_t item_bytes);

__attribute__((returns_nonnull)) void *st_copy(const void *items, size_t count, size_t item_bytes);

/* Returns `items` with room for `count` of them, growing `*capacity` geometrically. */
__attribute__((returns_nonnull)) void *st_grow(void *items, size_t *capacity, size_t count,
                                               size_t item_bytes);

/* A growable array; zero-initialise it, and free() its `items`. */
#define ST_VECTOR(type)                                                                            \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

#define ST_PUSH(vector, ...)                                                                       \
    ((vector)->items = st_grow((vector)->items, &(vector)->capacity, (vector)->count + 1,          \
                               sizeof(__typeof__(*(vector)->items))),                              \
     (vector)->items[(vector)->count] = (__VA_ARGS__), (void)(vector)->count++)
