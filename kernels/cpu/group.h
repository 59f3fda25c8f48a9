/* The CPU back end's collectives, over sockets. */
#pragma once

#include "kernels/group.h"

extern const st_group_calls st_cpu_group;
