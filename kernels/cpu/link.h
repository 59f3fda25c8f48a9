/* The CPU back end's links between workers: the blocks go down the socket itself. */
#pragma once

#include "kernels/link.h"

extern const st_link_calls st_cpu_link;
