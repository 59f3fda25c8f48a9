#include "tests/kernels/unchecked.h"

const float *every_value(st_dtype dtype) {
    static float values[ST_DTYPE_FP32][UINT16_MAX + 1];
    if (dtype == ST_DTYPE_FP32)
        return NULL;
    if (values[dtype][1] == 0)
        for (uint32_t bits = 0; bits <= UINT16_MAX; bits++)
            values[dtype][bits] = st_dtype_load(dtype, &(uint16_t){(uint16_t)bits}, 0);
    return values[dtype];
}
