/* Number formats, and a view of a tensor in host memory: what a checkpoint hands to a device. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/random.h"

typedef enum { ST_DTYPE_FP16, ST_DTYPE_BF16, ST_DTYPE_FP32 } st_dtype;

const char *st_dtype_name(st_dtype dtype); /* "fp16", "bf16" or "fp32" */
size_t st_dtype_bytes(st_dtype dtype);

/* Element `index` of an array, which need not be aligned. Storing rounds to nearest, ties to even.
 */
float st_dtype_load(st_dtype dtype, const void *values, size_t index);
void st_dtype_store(st_dtype dtype, void *values, size_t index, float value);

/* A row-major matrix; a vector is one row. With no `data` it is a dummy: the device fills it with
 * values drawn uniformly from `mean` ± `spread`, the same for one seed on every back end. */
typedef struct {
    const void *data; /* need not be aligned */
    st_dtype dtype;
    uint32_t rows, columns; /* no rows: the tensor is absent */
    struct {
        uint64_t seed;
        float mean, spread;
        uint64_t first, gap; /* for a part of a dummy: where it starts, and what each row skips */
    } dummy;
} st_tensor;

/* Element `index` in row-major order, of a dummy too. */
float st_tensor_value(const st_tensor *tensor, size_t index);

/* A dummy's element, before it is scaled to the mean and the spread. */
ST_HOST_DEVICE float st_tensor_noise(const st_tensor *tensor, size_t index) {
    uint64_t skipped = tensor->dummy.gap ? index / tensor->columns * tensor->dummy.gap : 0;
    return st_random_signed(tensor->dummy.seed, tensor->dummy.first + index + skipped);
}

/* A view of some rows. An absent tensor stays absent, here and below. */
st_tensor st_tensor_rows(st_tensor tensor, uint32_t first, uint32_t count);

/* Some columns. If they have to be copied, `*copy` is set to memory for the caller to free(). */
st_tensor st_tensor_columns(st_tensor tensor, uint32_t first, uint32_t count, void **copy);
