/* What this machine, and the control groups that the process is in, leave for it. */
#pragma once

#include "kernels/kernels.h"

/* File pages that the system can drop count as free. */
st_memory_info st_cpu_host_memory(void);

uint32_t st_cpu_host_processors(void);

/* Aligned to a cache line and not cleared. Refuses more than is free, which the system would grant
 * and then kill the process for using. Release with free(). */
void *st_cpu_host_alloc(size_t bytes, st_error *error);
