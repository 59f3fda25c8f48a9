/* For the oracle's and the judge's inner loops, which would be most of the suite's time and are not
 * what it tests. */
#pragma once

#include "base/tensor.h"

#define UNCHECKED static __attribute__((no_sanitize("address", "undefined")))

/* What each pattern of 16 bits means in fp16 or bf16. NULL for fp32. */
const float *every_value(st_dtype dtype);
