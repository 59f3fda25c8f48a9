/* The host tier of a pool that is itself in host memory. */
#pragma once

#include "kernels/host_store.h"

extern const st_host_store_calls st_cpu_host_store;
