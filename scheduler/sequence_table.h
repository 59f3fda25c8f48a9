/* Every sequence in flight, by id and in order of arrival. What workers report and the time go in;
 * orders for workers come out. A sequence is *queued* from when it is added, or loses its worker,
 * until a worker reports on it. */
#pragma once

#include "scheduler/sequence.h"

typedef struct st_sequence_table st_sequence_table;

st_sequence_table *st_sequence_table_create(uint32_t worker_count);
void st_sequence_table_free(st_sequence_table *table);

/* What the calls below have decided. The caller carries the orders out and empties the vector. */
st_orders *st_sequence_table_orders(st_sequence_table *table);
const st_router *st_sequence_table_router(const st_sequence_table *table);
size_t st_sequence_table_queued(const st_sequence_table *table);

/* Returns an id that is never 0, and higher than all before it. `owner` is not NULL. */
uint64_t st_sequence_table_add(st_sequence_table *table, uint32_t prompt_count, uint32_t max_tokens,
                               void *owner, double now_s);

/* Forgets a sequence wherever it has got to. One that has already ended is ignored. */
void st_sequence_table_cancel(st_sequence_table *table, uint64_t id);

/* NULL once it has ended. */
void *st_sequence_table_owner(const st_sequence_table *table, uint64_t id);
/* The owner of the oldest sequence, or NULL. */
void *st_sequence_table_oldest(const st_sequence_table *table);
/* The owner of a sequence that has been queued since before `time_s`, or NULL. */
void *st_sequence_table_queued_before(const st_sequence_table *table, double time_s);

/* A worker reports on a sequence. Returns its owner, or NULL if the report is stale and must be
 * dropped. A current report may then be followed by one of the two calls below. */
void *st_sequence_table_hear(st_sequence_table *table, uint32_t worker, uint64_t id,
                             uint32_t attempt);
void st_sequence_table_migrated(st_sequence_table *table, uint64_t id);
/* Counts a token. After its last one the sequence is forgotten. */
void st_sequence_table_advance(st_sequence_table *table, uint64_t id, bool stops);

void st_sequence_table_worker_up(st_sequence_table *table, uint32_t worker, st_role role);
/* Its sequences start again elsewhere, oldest first, or wait until some worker is up. */
void st_sequence_table_worker_down(st_sequence_table *table, uint32_t worker, double now_s);
void st_sequence_table_set_link(st_sequence_table *table, uint32_t from, uint32_t to, bool up);
