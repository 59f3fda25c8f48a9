/* Chooses each step: one row for every run that is decoding, then as much prefill as the objectives
 * leave room for. It plans from lengths alone, so a step can be planned before the tokens of the
 * one before it are known.
 *
 *   plan, plan, [accept each draw, retire, plan], ...
 *
 * Short of blocks, the run admitted last is preempted and later recomputed. The oldest never is, so
 * there is always progress. */
#pragma once

#include "scheduler/cost_model.h"
#include "scheduler/ledger.h"

enum { ST_PLANS_IN_FLIGHT = 2 };

typedef struct {
    uint32_t max_rows, max_sequences; /* the ledger has as many slots; no more than max_rows */
    uint32_t tile_rows;               /* a step that is cut short is cut at a multiple of this */
    double ttft_s, tpot_s;            /* INFINITY for none */
} st_batcher_options;

typedef struct {
    st_run *run;
    uint32_t cached, rows; /* the rows are the tokens from position `cached` on */
    uint32_t scores;       /* how many rows, the last but for a draw, score the token after them */
    bool draws;            /* the last row's logits give the next token */
    bool first_draw;       /* in this slot */
} st_plan_entry;

/* The position of the token that the entry's first row of logits scores or draws. */
static inline uint32_t st_plan_entry_first_position(const st_plan_entry *entry) {
    return entry->cached + entry->rows + 1 - entry->scores - entry->draws;
}

typedef struct {
    st_plan_entry *entries; /* those of one row first */
    uint32_t count;
    st_step_work work; /* with no more outputs than `max_sequences` */
} st_plan;

typedef struct st_batcher st_batcher;

/* It borrows the ledger and the cost model. */
st_batcher *st_batcher_create(st_ledger *ledger, st_cost_model *costs, st_batcher_options options);
void st_batcher_free(st_batcher *batcher);

/* The next step, or NULL if there is no work or enough in flight. It lives until it is retired. */
const st_plan *st_batcher_plan(st_batcher *batcher);

/* The step that will retire next, or NULL. */
const st_plan *st_batcher_oldest(const st_batcher *batcher);

/* False once a run has stopped or been cancelled: a token that was in flight is then discarded. */
bool st_batcher_wants_token(const st_run *run);

/* Counts the token that the oldest step drew for a run that wants it. */
void st_batcher_accept(st_batcher *batcher, st_run *run, bool ends_sequence);

/* Ends a run that wants its token, since one of its scores has failed. */
void st_batcher_reject(st_batcher *batcher, st_run *run);

/* The oldest step is over, and took this long. */
void st_batcher_retire(st_batcher *batcher, double seconds);
