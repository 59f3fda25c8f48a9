#include "base/tensor.h"

#include <math.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"

const char *st_dtype_name(st_dtype dtype) {
    static const char *const NAMES[] = {"fp16", "bf16", "fp32"};
    return NAMES[dtype];
}

size_t st_dtype_bytes(st_dtype dtype) {
    return dtype == ST_DTYPE_FP32 ? 4 : 2;
}

typedef union {
    float value;
    uint32_t bits;
} float_bits;

static float from_fp16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, magnitude = half & 0x7FFF;
    float_bits wide = {.bits = (magnitude << 13) + ((127 - 15) << 23)};
    if (magnitude >= 0x7C00)
        wide.bits |= 0x7F800000;
    else if (magnitude < 0x0400)
        wide.value = (float)magnitude * 0x1p-24F;
    wide.bits |= sign;
    return wide.value;
}

static uint16_t to_fp16(float value) {
    uint32_t bits = (float_bits){value}.bits, sign = bits >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (isnan(value))
        return 0x7E00;
    if (magnitude >= 65520.0F)
        return (uint16_t)(sign | 0x7C00);
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (uint32_t)lrintf(magnitude * 0x1p24F));
    bits = (bits & 0x7FFFFFFF) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13);
}

static uint16_t to_bf16(float value) {
    uint32_t bits = (float_bits){value}.bits;
    return isnan(value) ? 0x7FC0 : (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

float st_dtype_load(st_dtype dtype, const void *values, size_t index) {
    if (dtype == ST_DTYPE_FP32) {
        float value;
        memcpy(&value, (const char *)values + index * sizeof value, sizeof value);
        return value;
    }
    uint16_t half;
    memcpy(&half, (const char *)values + index * sizeof half, sizeof half);
    return dtype == ST_DTYPE_FP16 ? from_fp16(half)
                                  : (float_bits){.bits = (uint32_t)half << 16}.value;
}

void st_dtype_store(st_dtype dtype, void *values, size_t index, float value) {
    if (dtype == ST_DTYPE_FP32) {
        memcpy((char *)values + index * sizeof value, &value, sizeof value);
        return;
    }
    uint16_t half = dtype == ST_DTYPE_FP16 ? to_fp16(value) : to_bf16(value);
    memcpy((char *)values + index * sizeof half, &half, sizeof half);
}

float st_tensor_value(const st_tensor *tensor, size_t index) {
    if (tensor->data)
        return st_dtype_load(tensor->dtype, tensor->data, index);
    return fmaf(st_tensor_noise(tensor, index), tensor->dummy.spread, tensor->dummy.mean);
}

static void skip_elements(st_tensor *tensor, size_t count) {
    if (tensor->data)
        tensor->data = (const char *)tensor->data + count * st_dtype_bytes(tensor->dtype);
    else
        tensor->dummy.first += count;
}

st_tensor st_tensor_rows(st_tensor tensor, uint32_t first, uint32_t count) {
    if (tensor.rows == 0)
        return tensor;
    ST_ASSERT(first + count <= tensor.rows);
    skip_elements(&tensor, first * (tensor.columns + tensor.dummy.gap));
    tensor.rows = count;
    return tensor;
}

st_tensor st_tensor_columns(st_tensor tensor, uint32_t first, uint32_t count, void **copy) {
    if (tensor.rows == 0 || count == tensor.columns)
        return tensor;
    ST_ASSERT(first + count <= tensor.columns);
    skip_elements(&tensor, first);
    if (!tensor.data) {
        tensor.dummy.gap += tensor.columns - count;
    } else if (tensor.rows > 1) {
        size_t bytes = st_dtype_bytes(tensor.dtype);
        char *rows = *copy = st_alloc((size_t)tensor.rows * count, bytes);
        for (size_t row = 0; row < tensor.rows; row++)
            memcpy(rows + row * count * bytes,
                   (const char *)tensor.data + row * tensor.columns * bytes, count * bytes);
        tensor.data = rows;
    }
    tensor.columns = count;
    return tensor;
}
