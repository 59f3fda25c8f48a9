/* The reader of model.safetensors. */
#include "tests/fuzz/listing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    return check_listing(st_safetensors_list, data, size);
}
