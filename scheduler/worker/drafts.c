#include "scheduler/worker/drafts.h"

#include <math.h>

/* About how long the host takes from the end of one step to the start of the next. The device
 * waits so before a step with drafts, and again after it. */
static const double IDLE_S = 1.5e-4;
/* Drafts are used if they promise this many times the tokens a second; the estimates are rough. */
static const double LEAST_GAIN = 1.05;
/* However cheap a row seems, a less likely draft does not repay it. */
static const double LEAST_CHANCE = 0.02;

typedef struct {
    st_queues *queues;
    const st_cost_model *costs; /* NULL if no clock may decide */
    st_draft_options options;
    st_draft_limits limits;
    uint32_t sequences;
} choice;

/* The decode rows of the next step, with the drafts so far. */
typedef struct {
    st_step_work work, pass; /* the latter is the drafter's last */
    double earlier_passes;   /* their time */
    double tokens, time;     /* expected */
} estimate;

static double pass_time(const choice *c, st_step_work pass) {
    if (!c->options.pass_costs)
        return 0;
    return c->costs ? st_cost_model_predict_s(c->options.pass_costs, pass)
                    : c->options.nominal.pass_s;
}

static double step_time(const choice *c, st_step_work work) {
    return c->costs
               ? st_cost_model_predict_s(c->costs, work)
               : c->options.nominal.step_s + c->options.nominal.row_s * (work.rows - c->sequences);
}

static bool is_faster(const estimate *a, const estimate *b) {
    return a->tokens * b->time > b->tokens * a->time;
}

static bool is_decoding(const st_worker_sequence *seq) {
    return st_worker_sequence_rows_to_go(seq) == 1 && !seq->paused;
}

/* Drafts stay within the block of the sequence's own row, so they never take room from anyone. */
static uint32_t room_for_drafts(const st_queues *queues, const st_worker_sequence *seq) {
    uint32_t block_tokens = queues->manager->layout.block_tokens;
    if (!is_decoding(seq) || !seq->outlook.can_draft)
        return 0;
    return ST_MIN(block_tokens - 1 - seq->scheduled_tokens % block_tokens,
                  seq->limit - seq->planned_length - 1);
}

static void add_draft(const choice *c, estimate *step, st_worker_sequence *seq) {
    uint32_t rows = 1 + seq->drafts_wanted;
    double chance = seq->outlook.first_chance * pow(seq->outlook.later_chance, seq->drafts_wanted);
    estimate with = *step;
    st_step_work_remove(&with.work, seq->scheduled_tokens, rows, rows);
    st_step_work_add(&with.work, seq->scheduled_tokens, rows + 1, rows + 1);
    st_step_work_add(&with.pass, seq->scheduled_tokens, 1, 1);
    with.tokens += chance;
    with.time = step_time(c, with.work) + with.earlier_passes + pass_time(c, with.pass);
    bool repays = is_faster(&with, step) && chance >= LEAST_CHANCE &&
                  (!c->costs || with.time <= c->limits.seconds);
    if (repays || seq->drafts_wanted < c->options.least) {
        seq->drafts_wanted++;
        *step = with;
    }
}

static void keep_at_most(st_queues *queues, uint32_t drafts) {
    ST_QUEUES_FOREACH (seq, queues, ST_SEQ_RUNNING)
        seq->drafts_wanted = ST_MIN(seq->drafts_wanted, drafts);
}

/* Offers one more draft to the sequences that have this many. They share a drafter's pass, so each
 * must repay only its own rows, and all together the pass. */
static bool add_round(const choice *c, estimate *step, uint32_t drafts) {
    estimate with = {.work = step->work, .tokens = step->tokens};
    with.earlier_passes = step->time - step_time(c, step->work);
    with.time = step->time + pass_time(c, with.pass);
    ST_QUEUES_FOREACH (seq, c->queues, ST_SEQ_RUNNING)
        if (seq->drafts_wanted == drafts && with.work.rows < c->limits.rows &&
            room_for_drafts(c->queues, seq) > drafts)
            add_draft(c, &with, seq);
    if (with.pass.rows == 0)
        return false;
    if (drafts >= c->options.least && !is_faster(&with, step)) {
        keep_at_most(c->queues, drafts);
        return false;
    }
    *step = with;
    return true;
}

bool st_drafts_choose(st_queues *queues, const st_cost_model *costs, st_draft_options options,
                      st_draft_limits limits) {
    bool by_clock = !options.rows_change_rounding || queues->shares.request_count > 1;
    estimate plain = {0};
    ST_QUEUES_FOREACH (seq, queues, ST_SEQ_RUNNING) {
        seq->drafts_wanted = 0;
        if (is_decoding(seq))
            st_step_work_add(&plain.work, seq->scheduled_tokens, 1, 1);
    }
    choice c = {queues, by_clock ? costs : NULL, options, limits, plain.work.rows};
    plain.tokens = c.sequences;
    plain.time = step_time(&c, plain.work);
    estimate step = plain;
    uint32_t rounds = 0;
    while (rounds < options.most && add_round(&c, &step, rounds))
        rounds++;
    if (rounds == 0)
        return false;
    double time = step.time + 2 * IDLE_S;
    if (options.least > 0 || step.tokens * plain.time >= LEAST_GAIN * plain.tokens * time)
        return true;
    keep_at_most(queues, 0);
    return false;
}
