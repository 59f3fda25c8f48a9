/* The worker's entry points, for the daemon's main(). */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Runs one rank of a worker until the front closes its socket, and returns the exit status. The
 * descriptors after that one join rank 0 to each other rank. */
int st_engine_run(int front_fd, uint32_t rank);

/* How many GPUs a worker could use, and the memory of the smallest; with none, `why_none` gives the
 * reason. It loads the driver, so the front calls it in a child process. */
uint32_t st_engine_count_gpus(uint64_t *card_bytes, st_error *why_none);
