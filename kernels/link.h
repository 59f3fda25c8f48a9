/* Moving KV blocks between two workers' pools: NCCL between GPUs, a socket between CPUs. */
#pragma once

typedef struct st_device st_device;
typedef struct st_link_calls st_link_calls;
