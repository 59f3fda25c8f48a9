/* One life of a worker: this program run again as `stserve worker --front-fd 3`, the socket to it,
 * and the watch on its heartbeats. */
#pragma once

#include <uv.h>

#include "wire/messages.h"

typedef struct st_worker_process st_worker_process;

/* First any messages, then `lost` once, then `ended` once. None is called from inside a send. */
typedef struct {
    void (*message)(void *context, const st_message *message);
    void (*lost)(void *context); /* nothing more will be heard from it */
    /* It is gone, and so is the handle. It `crashed` if the first cause was a fault of its own,
     * which a request may have provoked: not a kill, a freeze or the loss of another process. */
    void (*ended)(void *context, const char *why, bool crashed);
    void *context;
} st_worker_watcher;

/* `variables` are NAME=VALUE strings, ending in NULL, that override the front's environment. */
st_worker_process *st_worker_process_start(uv_loop_t *loop, char *const *variables,
                                           st_worker_watcher watcher, st_error *error);
int st_worker_process_id(const st_worker_process *process);
void st_worker_process_send(st_worker_process *process, const st_message *message);

/* Closes its socket, on which a worker exits, and kills it if it lingers. */
void st_worker_process_stop(st_worker_process *process);
/* Kills it now; `why` is what `ended` will be given. */
void st_worker_process_kill(st_worker_process *process, const char *why);

/* Has the kernel kill the calling process when the thread that started it ends. */
void st_process_die_with_parent(void);
