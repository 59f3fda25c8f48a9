/* A worker's links to its peers, as the main thread sees them: it accepts and opens them, passes
 * grants between the hand-off and their sockets, and gives the transfers to their threads. Nothing
 * here waits. */
#pragma once

#include "engine/job.h"
#include "engine/rank.h"

typedef struct st_migration st_migration;
typedef ST_VECTOR(struct pollfd) st_poll_list;

/* All borrowed. */
typedef struct {
    st_worker_key self;
    st_rank *rank;
    st_ledger *ledger;
    st_job_table *jobs;
    st_report *report;
    st_front_socket *front;
} st_migration_context;

st_migration *st_migration_create(st_migration_context context, st_error *error);
/* Aborts every link, and waits for its transfers to end. */
void st_migration_free(st_migration *migration);

st_str st_migration_address(const st_migration *migration);

/* Opens a link that sends to this peer. The front is told how that went, and when it is lost. */
void st_migration_connect(st_migration *migration, st_worker_key peer, st_str address);

/* Drops the links to and from a dead peer. */
void st_migration_forget(st_migration *migration, st_worker_key peer);

/* Clears a new run's `hand_to` and `take_from` where there is no link for them. */
void st_migration_check_links(const st_migration *migration, st_run *run);

/* Asks for the blocks of the waiting runs that there is now room for. */
void st_migration_grant(st_migration *migration);

/* Appends what to poll for. Serve it with those same entries before any other call. */
void st_migration_watch(const st_migration *migration, st_poll_list *watches);
void st_migration_serve(st_migration *migration, const struct pollfd *watches);
