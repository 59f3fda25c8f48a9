#include <criterion/criterion.h>
#include <math.h>

#include "base/tensor.h"

static float value_of(st_dtype dtype, uint32_t bits) {
    return st_dtype_load(dtype, &(uint16_t){(uint16_t)bits}, 0);
}

static uint32_t bits_of(st_dtype dtype, float value) {
    uint16_t bits = 0;
    st_dtype_store(dtype, &bits, 0, value);
    return bits;
}

/* Between each value and the next: either side of the middle, and the middle itself. */
static size_t count_misrounded(st_dtype dtype, uint32_t largest) {
    size_t wrong = 0;
    for (uint32_t bits = 0; bits < largest; bits++) {
        float low = value_of(dtype, bits), middle = low + (value_of(dtype, bits + 1) - low) / 2;
        wrong += bits_of(dtype, low) != bits || bits_of(dtype, -low) != (bits | 0x8000);
        wrong += bits_of(dtype, nextafterf(middle, 0)) != bits;
        wrong += bits_of(dtype, middle) != bits + bits % 2;
        wrong += bits_of(dtype, nextafterf(middle, INFINITY)) != bits + 1;
    }
    return wrong;
}

Test(tensor, every_16_bit_value_rounds_to_nearest_with_ties_to_even) {
    cr_expect_eq(count_misrounded(ST_DTYPE_FP16, 0x7BFF), 0);
    cr_expect_eq(count_misrounded(ST_DTYPE_BF16, 0x7F7F), 0);
}

Test(tensor, the_formats_have_their_standard_landmarks) {
    cr_expect_eq(value_of(ST_DTYPE_FP16, 0x3C00), 1.0F);
    cr_expect_eq(value_of(ST_DTYPE_FP16, 0x0001), 0x1p-24F);
    cr_expect_eq(value_of(ST_DTYPE_FP16, 0x7BFF), 65504.0F);
    cr_expect_eq(value_of(ST_DTYPE_FP16, 0xFC00), -INFINITY);
    cr_expect_eq(value_of(ST_DTYPE_BF16, 0xC020), -2.5F);
    cr_expect_eq(bits_of(ST_DTYPE_FP16, 65519.0F), 0x7BFF);
    cr_expect_eq(bits_of(ST_DTYPE_FP16, 65520.0F), 0x7C00);
    cr_expect(isnan(value_of(ST_DTYPE_FP16, bits_of(ST_DTYPE_FP16, NAN))));
    cr_expect(isnan(value_of(ST_DTYPE_BF16, bits_of(ST_DTYPE_BF16, NAN))));
}
