/* Who holds what on one worker: every run, by state, with its blocks and its sampler slot. A run is
 * one sequence's stay on a worker, and is known here by its lengths alone.
 *
 * The batcher and the hand-off move runs between states. The rule that both rest on is kept here:
 * nothing is given back while a step or a transfer can still touch it. */
#pragma once

#include "scheduler/block_pool.h"

typedef enum {
    ST_RUN_WAITING,   /* holds nothing */
    ST_RUN_RECEIVING, /* has granted blocks to the worker that prefilled it */
    ST_RUN_RUNNING,
    ST_RUN_PREEMPTED, /* will wait again once its steps retire */
    ST_RUN_FINISHING, /* its last token here is in flight */
    ST_RUN_HELD,      /* keeps its blocks until the worker that will decode it has room */
    ST_RUN_SENDING,
    ST_RUN_ENDED,    /* will be released once its steps retire */
    ST_RUN_RELEASED, /* holds nothing, and waits for its owner to collect it */
    ST_RUN_STATES,
} st_run_state;

typedef uint64_t st_peer_id; /* one life of another worker; 0 is none */

typedef struct st_run {
    /* The owner sets these before adding the run. */
    uint32_t prompt_length;
    uint32_t length; /* tokens known; it grows as they are accepted */
    uint32_t limit;  /* the length at which it leaves this worker */
    st_peer_id hand_to, take_from;
    /* 0, or the next position in the prompt whose token must be scored, from the logits of the row
     * before it. It rises as steps are planned, and is not set back by a preemption. */
    uint32_t score_from;

    st_run_state state;
    uint32_t cached;  /* tokens whose keys and values are written, or will be by a step in flight */
    uint32_t planned; /* `length`, and the tokens being drawn */
    uint32_t steps_in_flight;
    uint32_t *blocks, block_count;
    uint32_t slot;
    bool has_slot;
    bool drawing;   /* its slot has been reset for it */
    bool cancelled; /* while receiving */
    struct st_run *previous, *next;
} st_run;

typedef struct {
    st_run *first, *last;
    uint32_t count;
} st_run_list;

typedef struct {
    st_run_list runs[ST_RUN_STATES]; /* each in order of arrival there */
    st_block_pool *pool;
    uint32_t blocks, block_tokens;
    uint32_t *free_slots, free_slot_count;
    uint32_t growing; /* runs that hold blocks and may need more */
    uint64_t preemptions;
} st_ledger;

st_ledger *st_ledger_create(uint32_t blocks, uint32_t block_tokens, uint32_t slots);
/* Every run must have been collected. */
void st_ledger_free(st_ledger *ledger);

uint32_t st_ledger_blocks_for(const st_ledger *ledger, uint32_t tokens);

/* Whether a run with this limit could finish with the pool to itself. */
bool st_ledger_can_ever_fit(const st_ledger *ledger, uint32_t limit);

/* The run must be able to fit, and stay where it is in memory until it is collected. */
void st_ledger_add(st_ledger *ledger, st_run *run);

/* Ends a run in any state. Its tokens in flight are discarded. */
void st_ledger_cancel(st_ledger *ledger, st_run *run);

/* Takes one released run out of the ledger, or returns NULL. */
st_run *st_ledger_collect(st_ledger *ledger);

/* The rest is for the batcher and the hand-off. */

void st_ledger_move(st_ledger *ledger, st_run *run, st_run_state state);

/* Gives the first waiting run a slot and blocks for all its known tokens, and moves it to `state`.
 * False if that would not leave a block for each run that is still growing. */
bool st_ledger_admit(st_ledger *ledger, st_run_state state);

/* Gives a run one more block, if there is one. */
bool st_ledger_grow(st_ledger *ledger, st_run *run);

void st_ledger_release_slot(st_ledger *ledger, st_run *run);
void st_ledger_preempt(st_ledger *ledger, st_run *run);
void st_ledger_end(st_ledger *ledger, st_run *run);

/* Takes back what preempted and ended runs hold, if their steps have retired. */
void st_ledger_settle(st_ledger *ledger);

/* How many blocks will leave their runs as the steps in flight retire. */
uint32_t st_ledger_blocks_leaving(const st_ledger *ledger);
