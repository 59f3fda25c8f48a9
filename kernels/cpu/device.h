/* A CPU device, as the files of this back end see it. Each operation has two halves: its entry in
 * the table queues a command, and the command shares the work among the pool's threads. */
#pragma once

#include "kernels/cpu/pool.h"
#include "kernels/cpu/queue.h"
#include "kernels/cpu/simd.h"
#include "kernels/kernels.h"

typedef struct {
    st_device base;
    const st_cpu_simd *simd;
    st_cpu_queue *queue;
    st_cpu_pool *pool; /* for commands alone */
    uint32_t threads;
} st_cpu_device;

static inline st_cpu_device *st_cpu_device_of(st_device *device) {
    return (st_cpu_device *)device;
}
