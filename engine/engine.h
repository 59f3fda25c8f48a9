/* The worker's entry points, for the daemon's main(). */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Runs a worker on its socket to the front until that closes. Returns the exit status. */
int st_engine_run(int front_fd);

/* How many GPUs a worker could use; with none, `why_none` gives the reason. It loads the driver, so
 * the front calls it in a child process. */
uint32_t st_engine_count_gpus(st_error *why_none);
