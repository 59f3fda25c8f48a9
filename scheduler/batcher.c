#include "scheduler/batcher.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

/* Where decoding alone misses the TPOT objective, prefill may still lengthen a step this much. */
static const double LEAST_PREFILL_SHARE = 0.25;
/* A new prompt waits for the steps in flight and then for its own. */
static const double STEPS_TO_FIRST_TOKEN = ST_PLANS_IN_FLIGHT + 1;

enum { TILES_IN_A_LARGE_STEP = 8 }; /* from here on a step is cut at every second tile */

struct st_batcher {
    st_ledger *ledger;
    st_cost_model *costs;
    st_batcher_options options;
    st_plan plans[ST_PLANS_IN_FLIGHT];
    uint64_t planned, retired;
    st_run **prefilling; /* scratch: the running runs that have more than a row to go */
};

/* A plan in the making. Only its decode rows are certain until it is committed. */
typedef struct {
    st_plan *plan;
    uint32_t decode_count, prefilling_count;
    bool streaming; /* a run in it is past its first token, so TPOT applies */
    uint32_t blocks_short;
} draft;

st_batcher *st_batcher_create(st_ledger *ledger, st_cost_model *costs, st_batcher_options options) {
    ST_ASSERT(options.max_sequences <= options.max_rows && options.tile_rows > 0);
    ST_ASSERT(ledger->free_slot_count == options.max_sequences);
    st_batcher *batcher = st_alloc(1, sizeof *batcher);
    *batcher = (st_batcher){.ledger = ledger, .costs = costs, .options = options};
    for (int i = 0; i < ST_PLANS_IN_FLIGHT; i++)
        batcher->plans[i].entries = st_alloc(options.max_sequences, sizeof(st_plan_entry));
    batcher->prefilling = (st_run **)st_alloc(options.max_sequences, sizeof(st_run *));
    return batcher;
}

void st_batcher_free(st_batcher *batcher) {
    for (int i = 0; i < ST_PLANS_IN_FLIGHT; i++)
        free(batcher->plans[i].entries);
    free((void *)batcher->prefilling);
    free(batcher);
}

static uint32_t rows_to_go(const st_run *run) {
    return run->planned - run->cached;
}

static bool is_scoring(const st_run *run) {
    return run->score_from > 0 && run->score_from < run->prompt_length;
}

/* How many of the run's next rows need logits. They are the last of them. */
static uint32_t outputs_of(const st_run *run, uint32_t rows) {
    if (!is_scoring(run))
        return rows == rows_to_go(run);
    uint32_t end = run->cached + rows + 1;
    return end > run->score_from ? end - run->score_from : 0;
}

/* The most of the run's next rows that need no more than `outputs` rows of logits. */
static uint32_t rows_for_outputs(const st_run *run, uint32_t outputs) {
    if (!is_scoring(run))
        return outputs > 0 ? rows_to_go(run) : 0;
    return ST_MIN(rows_to_go(run), run->score_from - 1 - run->cached + outputs);
}

static st_step_work work_with(st_step_work work, const st_run *run, uint32_t rows) {
    st_step_work_add(&work, run->cached, rows, outputs_of(run, rows));
    return work;
}

static void add_entry(st_plan *plan, st_run *run, uint32_t rows) {
    plan->entries[plan->count++] = (st_plan_entry){.run = run, .cached = run->cached, .rows = rows};
    plan->work = work_with(plan->work, run, rows);
}

/* Finds a block for the run's next row, preempting younger runs unless enough blocks are already on
 * their way back. False if the run must sit this step out. */
static bool make_room(st_ledger *ledger, draft *step, st_run *run) {
    while (!st_ledger_grow(ledger, run)) {
        st_run *youngest = ledger->runs[ST_RUN_RUNNING].last;
        if (youngest == run || st_ledger_blocks_leaving(ledger) > step->blocks_short) {
            step->blocks_short++;
            return false;
        }
        st_ledger_preempt(ledger, youngest);
    }
    return true;
}

static void add_decode_rows(st_batcher *batcher, draft *step) {
    st_ledger *ledger = batcher->ledger;
    for (st_run *run = ledger->runs[ST_RUN_RUNNING].first; run; run = run->next) {
        if (rows_to_go(run) > 1) {
            batcher->prefilling[step->prefilling_count++] = run;
        } else if (run->cached < (uint64_t)run->block_count * ledger->block_tokens ||
                   make_room(ledger, step, run)) {
            add_entry(step->plan, run, 1);
            step->streaming |= run->planned > run->prompt_length;
        }
    }
    step->decode_count = step->plan->count;
}

/* Runs that have started their prefill, oldest first, and then waiting ones while there is room. */
static st_run *next_to_prefill(st_batcher *batcher, const draft *step) {
    uint32_t index = step->plan->count - step->decode_count;
    if (index < step->prefilling_count)
        return batcher->prefilling[index];
    st_run *run = batcher->ledger->runs[ST_RUN_WAITING].first;
    return run && !run->take_from && st_ledger_admit(batcher->ledger, ST_RUN_RUNNING) ? run : NULL;
}

/* The most rows of a run, up to `most`, that keep the step within its time. */
static uint32_t rows_within(const st_batcher *batcher, st_step_work work, const st_run *run,
                            uint32_t most, double budget_s) {
    uint32_t least = 0;
    for (uint32_t rows = most; least < most; rows = most - (most - least) / 2) {
        if (st_cost_model_predict_s(batcher->costs, work_with(work, run, rows)) <= budget_s)
            least = rows;
        else
            most = rows - 1;
    }
    return least;
}

static double step_budget_s(const st_batcher *batcher, const draft *step) {
    if (!step->streaming)
        return batcher->options.ttft_s / STEPS_TO_FIRST_TOKEN;
    double decode_s = st_cost_model_predict_s(batcher->costs, step->plan->work);
    return fmax(batcher->options.tpot_s, decode_s * (1 + LEAST_PREFILL_SHARE));
}

/* A GEMM pays for whole tiles of rows, so a step that leaves work behind ends on a tile's edge. */
static void cut_at_a_tile(const st_batcher *batcher, st_plan *plan, uint32_t least_rows) {
    uint32_t tile = batcher->options.tile_rows;
    if (plan->work.rows >= TILES_IN_A_LARGE_STEP * tile)
        tile *= 2;
    uint32_t excess = ST_MIN(plan->work.rows % tile, plan->work.rows - least_rows);
    while (excess > 0) {
        st_plan_entry *last = &plan->entries[plan->count - 1];
        uint32_t cut = ST_MIN(excess, last->rows);
        last->rows -= cut;
        excess -= cut;
        plan->count -= last->rows == 0;
    }
}

static void add_prefill_rows(st_batcher *batcher, draft *step) {
    st_plan *plan = step->plan;
    uint32_t max_rows = batcher->options.max_rows, tile = batcher->options.tile_rows;
    double budget_s = step_budget_s(batcher, step);
    /* These are taken whatever they cost, so that no objective can stop progress. */
    uint32_t least_rows = ST_MIN(ST_ROUND_UP(plan->work.rows + tile / 2 + 1, tile), max_rows);
    while (plan->work.rows < max_rows) {
        st_run *run = next_to_prefill(batcher, step);
        if (!run)
            return;
        uint32_t most = rows_for_outputs(run, batcher->options.max_sequences - plan->work.outputs);
        most = ST_MIN(most, max_rows - plan->work.rows);
        /* With no stream to keep smooth, cutting the first prompt could only delay it. */
        if (!step->streaming && plan->count == step->decode_count)
            least_rows = ST_MAX(least_rows, plan->work.rows + most);
        uint32_t rows = rows_within(batcher, plan->work, run, most, budget_s);
        if (plan->work.rows + rows < least_rows)
            rows = ST_MIN(most, least_rows - plan->work.rows);
        if (rows > 0)
            add_entry(plan, run, rows);
        if (rows < rows_to_go(run)) {
            cut_at_a_tile(batcher, plan, ST_MIN(least_rows, plan->work.rows));
            return;
        }
    }
}

static void commit_entry(st_ledger *ledger, st_plan_entry *entry) {
    st_run *run = entry->run;
    entry->draws = entry->rows == rows_to_go(run);
    entry->scores = outputs_of(run, entry->rows) - entry->draws;
    run->score_from += entry->scores;
    entry->first_draw = entry->draws && !run->drawing;
    run->drawing |= entry->draws;
    run->cached += entry->rows;
    run->planned += entry->draws;
    run->steps_in_flight++;
    if (run->planned == run->limit)
        st_ledger_move(ledger, run, ST_RUN_FINISHING);
}

static void commit(st_ledger *ledger, st_plan *plan) {
    plan->work = (st_step_work){0};
    for (uint32_t i = 0, one_row_count = 0; i < plan->count; i++) {
        commit_entry(ledger, &plan->entries[i]);
        st_plan_entry entry = plan->entries[i];
        st_step_work_add(&plan->work, entry.cached, entry.rows, entry.scores + entry.draws);
        if (entry.rows == 1) {
            plan->entries[i] = plan->entries[one_row_count];
            plan->entries[one_row_count++] = entry;
        }
    }
}

const st_plan *st_batcher_plan(st_batcher *batcher) {
    if (batcher->planned - batcher->retired == ST_PLANS_IN_FLIGHT)
        return NULL;
    st_plan *plan = &batcher->plans[batcher->planned % ST_PLANS_IN_FLIGHT];
    *plan = (st_plan){.entries = plan->entries};
    draft step = {.plan = plan};
    add_decode_rows(batcher, &step);
    add_prefill_rows(batcher, &step);
    if (plan->count == 0)
        return NULL;
    commit(batcher->ledger, plan);
    batcher->planned++;
    return plan;
}

const st_plan *st_batcher_oldest(const st_batcher *batcher) {
    if (batcher->planned == batcher->retired)
        return NULL;
    return &batcher->plans[batcher->retired % ST_PLANS_IN_FLIGHT];
}

bool st_batcher_wants_token(const st_run *run) {
    return run->state != ST_RUN_ENDED;
}

void st_batcher_accept(st_batcher *batcher, st_run *run, bool ends_sequence) {
    ST_ASSERT(st_batcher_wants_token(run) && run->length < run->planned);
    run->length++;
    if (!ends_sequence && run->length < run->limit)
        return;
    if (ends_sequence || !run->hand_to) {
        st_ledger_end(batcher->ledger, run);
        return;
    }
    st_ledger_release_slot(batcher->ledger, run);
    st_ledger_move(batcher->ledger, run, ST_RUN_HELD);
}

void st_batcher_reject(st_batcher *batcher, st_run *run) {
    st_ledger_end(batcher->ledger, run);
}

void st_batcher_retire(st_batcher *batcher, double seconds) {
    const st_plan *plan = st_batcher_oldest(batcher);
    ST_ASSERT(plan);
    for (uint32_t i = 0; i < plan->count; i++)
        plan->entries[i].run->steps_in_flight--;
    st_cost_model_observe(batcher->costs, plan->work, seconds);
    st_ledger_settle(batcher->ledger);
    batcher->retired++;
}
