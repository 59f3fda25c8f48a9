#include "engine/step/executor.h"

#include <math.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "engine/step/drafting.h"
#include "engine/step/sampling_batch.h"
#include "engine/step/waiter.h"
#include "engine/system.h"

/* Draws that are queued this far into the forward pass leave the device no gap. */
static const double MASK_SHARE_OF_A_STEP = 0.75;
/* It takes about this long to wake a thread and hear back from it on a busy host. */
static const double LEAST_MASK_PATIENCE_S = 0.0005;

/* One in each stage of the deepest pipeline, and the next. */
enum { MOST_PLANS = ST_MAX_RANKS + 1 };
enum { MASKS_WITH_DRAFTS = 4 }; /* in a typical step of one sequence */

typedef struct {
    const st_plan *plan;
    st_instant sent; /* or when its drafts ended, if that was later */
} flight;

struct st_executor {
    st_rank *rank;
    st_scheduler *scheduler;
    const st_tokenizer *tokenizer;
    st_proposer *proposer;
    st_drafting *drafting; /* NULL without a proposer */
    st_report *report;
    st_batch_sequence *sequences;
    st_mask_builder *masks;
    st_sampling_batch *sampling;
    st_step_waiter *waiter;
    int ended_fd;

    /* Step i has the flight and the rank's results at i modulo their counts. It is sent to the
     * other ranks, then its forward pass is queued here, then its draws, and at last it is retired.
     */
    flight flights[MOST_PLANS];
    uint64_t sent, forwarded, sampled, retired;
    const st_plan *unsent; /* the next step, while other ranks lack its drafts */
    st_instant last_end;
    double masks_due_s; /* when the next step to be sampled stops waiting for them; or INFINITY */
};

st_executor *st_executor_create(st_rank *rank, st_scheduler *scheduler,
                                const st_tokenizer *tokenizer, st_proposer *proposer,
                                st_report *report, st_error *error) {
    st_sampling_batch *sampling = st_sampling_batch_create(rank->device, &rank->spec, error);
    if (!sampling)
        return NULL;
    st_executor *executor = st_alloc(1, sizeof *executor);
    *executor = (st_executor){
        .rank = rank,
        .scheduler = scheduler,
        .tokenizer = tokenizer,
        .proposer = proposer,
        .report = report,
        .sequences = st_alloc(rank->spec.max_sequences, sizeof *executor->sequences),
        .sampling = sampling,
        .ended_fd = st_system_wake_fd(),
        .masks_due_s = INFINITY,
    };
    executor->masks = st_mask_builder_create(tokenizer, rank->spec.vocabulary, executor->ended_fd);
    executor->waiter = st_step_waiter_create(rank->device, executor->ended_fd);
    if (proposer)
        executor->drafting = st_drafting_create(proposer, rank->device, rank->spec.max_sequences,
                                                executor->ended_fd);
    return executor;
}

st_mask_builder *st_executor_masks(const st_executor *executor) {
    return executor->masks;
}

int st_executor_fd(const st_executor *executor) {
    return executor->ended_fd;
}

/* A constrained sequence's draw may be withdrawn, and its row is then run again. */
static st_batch_state state_of(const st_executor *executor, const st_plan_entry *entry) {
    const uint32_t *own = entry->seq->state_pages;
    bool may_repeat = entry->draws && st_sequence_state_of(entry->seq)->constraint;
    st_batch_state state = {entry->source ? entry->source->pages : own, own,
                            .tentative = entry->drafts + may_repeat};
    if (entry->snapshot) {
        state.snapshot = entry->snapshot->pages;
        state.snapshot_at = entry->snapshot->blocks * executor->rank->spec.block_tokens;
    }
    return state;
}

static void list_sequences(st_executor *executor, const st_plan *plan) {
    for (uint32_t i = 0; i < plan->count; i++) {
        const st_plan_entry *entry = &plan->entries[i];
        const st_sequence_state *state = st_sequence_state_of(entry->seq);
        executor->sequences[i] = (st_batch_sequence){
            .cached = entry->cached,
            .rows = entry->rows,
            .outputs = st_plan_entry_outputs(entry),
            .tokens = entry->cached < state->seq.length ? state->tokens + entry->cached : NULL,
            .slot = state->seq.slot,
            .blocks = state->seq.tables,
            .lane_stride = state->seq.most_blocks,
            .state = state_of(executor, entry),
            .drafts = state->pending_drafts,
        };
    }
}

/* A request that is alone keeps nobody waiting, and no clock then decides what its steps hold. */
static bool has_one_request(const st_executor *executor) {
    return executor->scheduler->queues->shares.request_count <= 1;
}

static void begin_drafting(st_executor *executor, const st_plan *plan) {
    bool repeatable = !executor->rank->on_cpu && has_one_request(executor);
    for (uint32_t i = 0; i < plan->count; i++)
        st_sequence_state_of(plan->entries[i].seq)->repeatable = repeatable;
    st_drafting_begin(executor->drafting, plan, executor->forwarded == executor->retired);
}

static bool has_followers(const st_executor *executor) {
    return st_layout_ranks(executor->rank->slice.layout) > 1;
}

/* Other ranks are sent a plan's tokens, so with them the next plan waits for its drafts. */
static const st_plan *next_plan(st_executor *executor) {
    if (!executor->unsent) {
        executor->unsent = st_batcher_plan(executor->scheduler->batcher);
        if (executor->unsent && executor->drafting)
            begin_drafting(executor, executor->unsent);
    }
    const st_plan *plan = executor->unsent;
    if (executor->drafting && has_followers(executor) &&
        !st_drafting_finish(executor->drafting, &(st_instant){0}))
        return NULL;
    executor->unsent = NULL;
    return plan;
}

/* Gives the other ranks the next plan, if there is one. */
static bool send_plan(st_executor *executor) {
    const st_plan *plan = next_plan(executor);
    if (!plan)
        return false;
    ST_ASSERT(executor->sent - executor->retired < MOST_PLANS);
    executor->flights[executor->sent++ % MOST_PLANS] = (flight){plan, st_instant_now()};
    if (has_followers(executor)) {
        list_sequences(executor, plan);
        st_followers_begin_step(executor->rank->followers, executor->sequences, plan->count);
    }
    return true;
}

static void queue_forward(st_executor *executor) {
    const st_plan *plan = executor->flights[executor->forwarded++ % MOST_PLANS].plan;
    list_sequences(executor, plan);
    st_rank_forward(executor->rank, executor->sequences, plan->count);
}

void st_executor_stop(st_executor *executor) {
    st_device *device = executor->rank->device;
    st_step_waiter_free(executor->waiter);
    if (executor->drafting)
        st_drafting_free(executor->drafting);
    st_error ignored;
    while (device->kernels->finish(device, &ignored) && executor->forwarded < executor->sent)
        queue_forward(executor); /* the other ranks are waiting for this one's part */
}

void st_executor_free(st_executor *executor) {
    st_sampling_batch_free(executor->sampling);
    st_mask_builder_free(executor->masks);
    close(executor->ended_fd);
    free(executor->sequences);
    free(executor);
}

/* Masks. The mask for a step's draw needs the token before it, so it is built while the device runs
 * that step's forward pass. A sequence whose mask takes longer than that sits steps out. */

static double mask_patience_s(const st_executor *executor, const st_plan *plan) {
    double step_s = st_batcher_predict_s(executor->scheduler->batcher, plan);
    return fmax(step_s * MASK_SHARE_OF_A_STEP, LEAST_MASK_PATIENCE_S);
}

static bool has_tokens_before(const st_plan_entry *entry) {
    return entry->seq->length >= entry->cached + entry->rows - entry->drafts;
}

static bool lacks_mask(const st_plan_entry *entry) {
    st_constraint *constraint = st_sampling_batch_constraint_of(entry);
    const int32_t *drafts = st_sequence_state_of(entry->seq)->tokens + entry->seq->length;
    return constraint &&
           !(has_tokens_before(entry) && st_constraint_prepare(constraint, drafts, entry->drafts));
}

/* Whether the plan can be sampled now. Once its masks are overdue, the draws that lack one are
 * withdrawn, and it can. */
static bool settle_masks(st_executor *executor, const st_plan *plan) {
    bool lacking = false;
    for (uint32_t i = 0; i < plan->count; i++)
        lacking |= lacks_mask(&plan->entries[i]);
    if (executor->retired < executor->sampled) /* the device has yet to begin this step */
        return !lacking;
    double now_s = st_clock_monotonic_s();
    if (lacking && isinf(executor->masks_due_s))
        executor->masks_due_s = now_s + mask_patience_s(executor, plan);
    bool overdue = now_s >= executor->masks_due_s;
    if (lacking && (!overdue || has_one_request(executor)))
        return false;
    executor->masks_due_s = INFINITY;
    if (overdue)
        st_batcher_note_stall(executor->scheduler->batcher, plan);
    for (uint32_t i = 0; lacking && i < plan->count; i++)
        if (lacks_mask(&plan->entries[i]))
            st_batcher_withdraw_draw(executor->scheduler->batcher, plan, i);
    return true;
}

/* After a slow mask the next is likely to be slow too, so its sequence is not planned before that
 * mask is ready. */
static void pause_after_slow_masks(st_executor *executor, const st_plan *plan) {
    if (has_one_request(executor))
        return;
    double patience_s = mask_patience_s(executor, plan);
    for (const st_plan_entry *entry = plan->entries; entry < plan->entries + plan->count; entry++) {
        const st_constraint *constraint = st_sampling_batch_constraint_of(entry);
        if (constraint && st_constraint_mask_s(constraint) > patience_s)
            entry->seq->paused = true;
    }
}

static void resume_those_with_masks(st_executor *executor) {
    ST_QUEUES_FOREACH (seq, executor->scheduler->queues, ST_SEQ_RUNNING)
        if (seq->paused && seq->length == seq->planned_length) {
            seq->paused = !st_constraint_prepare(st_sequence_state_of(seq)->constraint, NULL, 0);
            seq->outlook.can_draft = false; /* or its next step would lack masks again */
        }
}

double st_executor_timeout_s(const st_executor *executor) {
    if (isinf(executor->masks_due_s) || has_one_request(executor))
        return INFINITY;
    return fmax(executor->masks_due_s - st_clock_monotonic_s(), 0);
}

bool st_executor_is_urgent(const st_executor *executor) {
    const st_rank *rank = executor->rank;
    return executor->drafting && !rank->on_cpu && rank->slice.layout.pipeline_parallel == 1 &&
           isinf(executor->masks_due_s) &&
           executor->sent - executor->retired + (executor->unsent != NULL) == 1;
}

static bool lacks_tokens(const st_plan *plan) {
    for (const st_plan_entry *entry = plan->entries; entry < plan->entries + plan->count; entry++)
        if (!has_tokens_before(entry) && st_batcher_wants_token(entry->seq))
            return true;
    return false;
}

/* Queues this rank's part of the oldest plan that lacks it, as far as it can. */
static bool queue_here(st_executor *executor) {
    if (executor->sampled == executor->sent || !st_step_waiter_has_room(executor->waiter))
        return false;
    if (executor->forwarded == executor->sampled)
        queue_forward(executor);
    flight *step = &executor->flights[executor->sampled % MOST_PLANS];
    if (executor->drafting && !has_followers(executor) &&
        !st_drafting_finish(executor->drafting, &step->sent))
        return false;
    const st_plan *plan = step->plan;
    bool follows = executor->drafting && st_drafting_follows(executor->drafting);
    if (follows && lacks_tokens(plan)) /* they come while the device runs this forward pass */
        return false;
    if (st_mask_builder_is_used(executor->masks)) {
        /* The next forward pass reads these tokens and overwrites their logits, so it waits too. */
        if (!settle_masks(executor, plan))
            return false;
        pause_after_slow_masks(executor, plan);
    }
    if (follows)
        st_drafting_follow(executor->drafting, plan);
    st_rank *rank = executor->rank;
    st_sampling_batch_queue(executor->sampling, plan, rank->sampler, rank->forward.logits,
                            rank->results[executor->sampled++ % ST_STEPS_IN_FLIGHT]);
    st_step_waiter_mark(executor->waiter);
    return true;
}

/* So the slots bound the memory that proposers take. The preempted are at the head of the queue. */
static void close_proposers_of_the_preempted(st_executor *executor) {
    for (st_worker_sequence *seq = executor->scheduler->queues->seqs[ST_SEQ_WAITING].first;
         seq && seq->preempted; seq = seq->next)
        st_sequence_state_close_proposer(st_sequence_state_of(seq));
}

void st_executor_queue(st_executor *executor) {
    bool pipelined = executor->rank->slice.layout.pipeline_parallel > 1;
    if (st_mask_builder_is_used(executor->masks))
        resume_those_with_masks(executor);
    do {
        while ((pipelined || executor->sampled == executor->sent) && send_plan(executor))
            continue;
    } while (queue_here(executor));
    if (executor->proposer)
        close_proposers_of_the_preempted(executor);
}

/* A step that has ended, while the scheduler retires it. */
typedef struct {
    st_executor *executor;
    const st_sample_result *results;
    double began_epoch_s, ended_epoch_s;
} ended_step;

static void note_run(void *context, st_worker_sequence *seq) {
    const ended_step *step = context;
    bool in_prompt = seq->length == seq->prompt_length;
    st_sequence_state_reach(st_sequence_state_of(seq),
                            in_prompt ? ST_EVENT_CONTEXT_BEGIN : ST_EVENT_DECODING_BEGIN,
                            step->began_epoch_s, step->executor->report);
}

/* Each draft needs a mask of its own, so a sequence whose masks are slow gets no drafts that would
 * keep others waiting. */
static void look_ahead(const st_executor *executor, st_sequence_state *state) {
    st_sequence_state_look_ahead(state, executor->proposer);
    if (state->constraint && !has_one_request(executor))
        state->seq.outlook.can_draft &=
            st_constraint_expected_s(state->constraint) * MASKS_WITH_DRAFTS <=
            mask_patience_s(executor, st_batcher_oldest(executor->scheduler->batcher));
}

static st_output_effect take_output(void *context, st_worker_sequence *seq, st_step_output output) {
    const ended_step *step = context;
    st_report *report = step->executor->report;
    st_sequence_state *state = st_sequence_state_of(seq);
    const st_sample_result *result = &step->results[output.row];
    if (output.scored)
        return st_sequence_state_take_score(state, output.position, result, report)
                   ? ST_OUTPUT_GOES_ON
                   : ST_OUTPUT_FAILS;
    bool equals_draft = output.drafted && result->token == state->tokens[output.position];
    bool ends = st_sequence_state_take_token(state, result, step->executor->tokenizer, report);
    bool stays = !ends && seq->length + 1 < seq->limit;
    if (seq->length == seq->prompt_length)
        st_sequence_state_reach(state, stays ? ST_EVENT_MIGRATION_END : ST_EVENT_CONTEXT_END,
                                step->ended_epoch_s, report);
    if (result->token == ST_TOKEN_NOT_FINITE)
        return ST_OUTPUT_FAILS;
    if (stays && step->executor->proposer)
        look_ahead(step->executor, state);
    if (ends)
        return ST_OUTPUT_ENDS;
    return equals_draft ? ST_OUTPUT_EQUALS_DRAFT : ST_OUTPUT_GOES_ON;
}

/* How long the step would have taken through an empty pipeline. A full one ends a step each time
 * its slowest stage does. */
static double step_seconds(const st_executor *executor, st_instant sent, st_instant ended) {
    double stages = executor->rank->slice.layout.pipeline_parallel;
    return fmin(ended.monotonic_s - sent.monotonic_s,
                (ended.monotonic_s - executor->last_end.monotonic_s) * stages);
}

static void retire_step(st_executor *executor, st_instant ended) {
    st_instant sent = executor->flights[executor->retired % MOST_PLANS].sent;
    double seconds = step_seconds(executor, sent, ended);
    ended_step step = {executor, executor->rank->results[executor->retired++ % ST_STEPS_IN_FLIGHT],
                       fmax(sent.epoch_s, ended.epoch_s - seconds), ended.epoch_s};
    st_scheduler_retire(executor->scheduler, (st_step_reader){note_run, take_output, &step},
                        seconds / executor->rank->slice.layout.pipeline_parallel);
    st_followers_end_work(executor->rank->followers);
    executor->last_end = ended;
}

bool st_executor_retire(st_executor *executor, st_error *error) {
    eventfd_t ignored = 0;
    eventfd_read(executor->ended_fd, &ignored);
    st_step_end end;
    if (!st_step_waiter_take(executor->waiter, &end))
        return true;
    if (end.failure)
        return st_fail(error, "%s", end.failure->message);
    retire_step(executor, end.ended);
    /* A step is planned between any two that retire, however late this thread is. What a plan knows
     * of a lone request's tokens, and so its drafts, then never depends on timing. */
    if (st_step_waiter_has_ended(executor->waiter))
        eventfd_write(executor->ended_fd, 1);
    return true;
}
