/* What libFuzzer calls. A target reports a broken property with ST_ASSERT, and returns 0. */
#pragma once

#include "base/text.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
/* Optional, and run once before any input. */
int LLVMFuzzerInitialize(int *argc, char ***argv);
