/* The CUDA back end's links between workers, over NCCL. */
#pragma once

#include "kernels/cuda/device.h"

namespace st {

extern const st_link_calls NCCL_LINK;

} // namespace st
