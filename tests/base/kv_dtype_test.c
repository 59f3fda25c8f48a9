#include <criterion/criterion.h>

#include "base/kv_dtype.h"
#include "base/minifloat.h"

static uint32_t exponent_for(float largest, float checkpoint_scale) {
    uint32_t bits;
    memcpy(&bits, &largest, sizeof bits);
    return st_kv_exponent(st_kv_scale_of(checkpoint_scale), bits);
}

/* The worst and the mean error are those of a sweep in NumPy. With a power of two alone they would
 * be 5.9% and 2.3%. */
Test(kv_dtype, the_largest_element_is_never_clipped_and_is_rounded_well) {
    enum { COUNT = 20000 };
    double sum = 0;
    for (uint32_t i = 0; i < COUNT; i++) {
        float largest = exp2f(18 + 28 * st_random_signed(1, i));
        float exact = largest * st_kv_inverse_scale(exponent_for(largest, 0));
        double off = fabsf(st_e4m3_value(st_e4m3_code(exact)) / exact - 1);
        cr_assert(exact > 223.9F && exact < 448.1F && off < 0.0371, "%g", largest);
        sum += off;
    }
    cr_expect_float_eq(sum / COUNT, 0.00998, 0.0003);
}

Test(kv_dtype, a_checkpoints_scale_is_kept_until_it_would_clip) {
    cr_expect_eq(st_kv_inverse_scale(exponent_for(0, 0.5F)), 2);
    cr_expect_eq(st_kv_inverse_scale(exponent_for(224, 0.5F)), 2);
    cr_expect_leq(st_kv_inverse_scale(exponent_for(225, 0.5F)) * 225, 448);
}

Test(kv_dtype, what_no_scale_holds_becomes_nan) {
    cr_expect_eq(exponent_for(1e15F, 0), ST_KV_NAN_EXPONENT);
    cr_expect_eq(exponent_for(INFINITY, 0), ST_KV_NAN_EXPONENT);
    cr_expect_eq(exponent_for(NAN, 0), ST_KV_NAN_EXPONENT);
}
