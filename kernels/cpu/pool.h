/* Threads that share out the tasks of one job at a time, and sleep when there is none. */
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "base/error.h"

typedef struct st_cpu_pool st_cpu_pool;

/* `thread` is below the pool's thread count, and no two running tasks have the same. */
typedef void st_cpu_task_fn(const void *job, uint32_t task, uint32_t thread);

/* `threads` counts the one that calls st_cpu_pool_run. */
st_cpu_pool *st_cpu_pool_create(uint32_t threads, st_error *error);
void st_cpu_pool_free(st_cpu_pool *pool);

/* Starts the tasks in order and returns when all have ended. One thread calls it. */
void st_cpu_pool_run(st_cpu_pool *pool, st_cpu_task_fn *run, const void *job, uint32_t tasks);

/* Starts a named thread that leaves the process's signals to others. */
bool st_cpu_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                         st_error *error);
