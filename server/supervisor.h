/* Keeps the configured workers running and linked: starts them, connects each prefill worker to
 * each worker that decodes, restarts the dead, and tells the dispatcher of all of it. */
#pragma once

#include <uv.h>

#include "server/dispatcher.h"

typedef struct st_supervisor st_supervisor;

/* How the first start-up ends: with one call of either. Until then a failure is not retried. */
typedef struct {
    void (*started)(void *context, uint32_t max_context);
    void (*failed)(void *context, const st_error *error);
    void *context;
} st_supervisor_watcher;

typedef struct {
    const char *state;   /* "starting", "ready" or "down" */
    const char *backend; /* NULL until it has first loaded */
    const int *pids;     /* one a rank, or none while it has no processes */
    uint32_t pid_count;
    uint32_t blocks, restarts;
    st_worker_stats stats; /* the counters include its earlier lives */
} st_worker_status;

/* The config's workers are placed, and the model has been read. */
st_supervisor *st_supervisor_create(uv_loop_t *loop, const st_config *config,
                                    const st_served_model *served, st_supervisor_watcher watcher);
void st_supervisor_start(st_supervisor *supervisor);
/* Ends every worker. The loop runs on until they are gone; free the supervisor after that. */
void st_supervisor_stop(st_supervisor *supervisor);
void st_supervisor_free(st_supervisor *supervisor);

st_dispatcher *st_supervisor_dispatcher(const st_supervisor *supervisor);
st_worker_status st_supervisor_worker(const st_supervisor *supervisor, uint32_t worker);
/* What carries blocks between workers: "nccl", "socket" or "none". */
const char *st_supervisor_transport(const st_supervisor *supervisor);
