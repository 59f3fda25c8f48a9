/* One sequence as the front sees it: where it runs, and what workers must be told when a token
 * comes, a worker dies or the client leaves. It deals in lengths; the tokens are the caller's.
 *
 *   UNPLACED --place--> PREFILLING --first token--> RUNNING --last token, cancel--> ENDED
 *      ^   `---place, with no hand-off--------------^  |
 *      `------------- a worker that it needs is lost --'                                        */
#pragma once

#include "base/memory.h"
#include "scheduler/router.h"

typedef enum {
    ST_SEQUENCE_UNPLACED,
    ST_SEQUENCE_PREFILLING, /* on `worker`, which will hand it to `peer` */
    ST_SEQUENCE_RUNNING,    /* to its end on `worker`; `peer`, if any, may still hold its blocks */
    ST_SEQUENCE_ENDED,
} st_sequence_phase;

typedef struct {
    uint64_t id;
    uint32_t attempt; /* rises each time it is placed, from 1 */
    uint32_t prompt_count, generated, max_tokens;
    st_sequence_phase phase;
    uint32_t worker, peer;
    uint32_t unread; /* tokens sent to `worker` that it has yet to show it has read */
} st_sequence;

typedef enum { ST_ORDER_SUBMIT, ST_ORDER_CANCEL } st_order_type;

/* Something to tell a worker that is up. A submission carries the sequence's tokens as they are
 * now, so orders are carried out, in order, before the next event. */
typedef struct {
    st_order_type type;
    uint32_t worker;
    uint64_t id;
    uint32_t attempt;
    uint32_t hand_to, take_from; /* or ST_NO_WORKER */
} st_order;

typedef ST_VECTOR(st_order) st_orders;

/* What every transition acts on: it keeps the router's loads true, and appends orders. */
typedef struct {
    st_router *router;
    st_orders orders;
} st_sequence_context;

st_sequence st_sequence_start(uint64_t id, uint32_t prompt_count, uint32_t max_tokens);

/* Starts a new attempt of an unplaced sequence. Some worker must be up. */
void st_sequence_place(st_sequence *sequence, st_sequence_context *context);

/* Whether a report from this worker about this attempt is current. */
bool st_sequence_heeds(const st_sequence *sequence, uint32_t worker, uint32_t attempt);

/* Its blocks have reached the worker that decodes it. */
void st_sequence_migrated(st_sequence *sequence);

/* Its worker made a token, which is the last if it `stops` or meets the limit. */
void st_sequence_advance(st_sequence *sequence, bool stops, st_sequence_context *context);

/* Leaves it unplaced if it cannot go on without `worker`, which is told nothing. */
void st_sequence_lose_worker(st_sequence *sequence, uint32_t worker, st_sequence_context *context);

/* Ends it in any phase. */
void st_sequence_cancel(st_sequence *sequence, st_sequence_context *context);
