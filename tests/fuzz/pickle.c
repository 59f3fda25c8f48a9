/* The reader of pytorch_model.bin: its pickles, in a zip archive or in the legacy layout. */
#include "tests/fuzz/listing.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    return check_listing(st_torch_list, data, size);
}
