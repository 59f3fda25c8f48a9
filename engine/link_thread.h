/* The thread that makes one link's blocking calls: it opens the link, does the transfers that it is
 * given in order, and closes it. Every transfer comes back exactly once, and only when nothing can
 * touch its blocks any more. */
#pragma once

#include "kernels/kernels.h"
#include "scheduler/ledger.h"
#include "wire/peer.h"

typedef struct {
    st_run *run; /* the caller's; NULL for a refusal */
    st_sequence_key key;
    uint32_t length;
    const uint32_t *blocks;
    uint32_t block_count;
    bool arrived; /* set when it comes back */
    double ended_epoch_s;
} st_transfer;

typedef struct {
    st_device *device;
    const st_kv_cache *cache;
    st_link *link; /* NULL: the thread makes one */
    int socket;
    bool sending;
    st_worker_key self, peer; /* a receiver learns its peer when the link opens */
    int wake_fd;              /* an eventfd, written whenever there is news */
} st_link_thread_options;

typedef enum { ST_LINK_OPENING, ST_LINK_OPEN, ST_LINK_CLOSED } st_link_state;

typedef struct {
    st_link_state state;
    st_worker_key peer;
    const st_error *failure; /* once it is closed: why, unless it was aborted */
} st_link_status;

typedef struct st_link_thread st_link_thread;

/* It takes over the link and the socket. From the link's opening until it is aborted, the caller
 * reads the socket at a sending end and writes it at a receiving one. */
st_link_thread *st_link_thread_start(st_link_thread_options options);

void st_link_thread_push(st_link_thread *thread, st_transfer transfer);

/* Takes back the oldest transfer, if it has ended. Once the link is closed, all have. */
bool st_link_thread_pop(st_link_thread *thread, st_transfer *transfer);

st_link_status st_link_thread_status(st_link_thread *thread);

/* Makes the link close soon, at both ends. */
void st_link_thread_abort(st_link_thread *thread);

/* Waits until the link is closed. */
void st_link_thread_join(st_link_thread *thread);

/* After the join. Returns the link, if there is one, to be used again or freed. */
st_link *st_link_thread_free(st_link_thread *thread);
