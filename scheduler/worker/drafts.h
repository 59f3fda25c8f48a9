/* How many drafts each decoding sequence brings to the next step. A draft is a guess at a token,
 * which the step verifies in one more row. It is accepted if it equals the token drawn there.
 *
 * Drafts follow a sequence's last token, so the step before must have retired, and the device idles
 * while the host plans. A draft is added if its chance of being accepted repays its row and its
 * drafting, and drafts are used at all only if together they repay that idle time. */
#pragma once

#include "scheduler/worker/cost_model.h"
#include "scheduler/worker/queues.h"

/* What a lone sequence's step is taken to cost where no clock may decide. */
typedef struct {
    double step_s, row_s, pass_s; /* a plain step, each draft's row in it, and a drafter's pass */
} st_nominal_costs;

typedef struct {
    uint32_t least, most; /* for one sequence in one step; `most` is 0 for no speculation */
    /* The back end's rounding depends on a step's rows. A request that runs alone must then get the
     * same drafts every time, so measured times may not decide them. */
    bool rows_change_rounding;
    /* Of a drafter's pass, which makes one more draft for each of its rows. NULL if drafts are
     * free. */
    const st_cost_model *pass_costs;
    st_nominal_costs nominal; /* with `rows_change_rounding` */
} st_draft_options;

typedef struct {
    uint32_t rows;  /* the most in the step, with each sequence's own */
    double seconds; /* the longest that drafts may make the step */
} st_draft_limits;

/* Sets `drafts_wanted` of every running sequence. False if that is 0 for all. */
bool st_drafts_choose(st_queues *queues, const st_cost_model *costs, st_draft_options options,
                      st_draft_limits limits);
