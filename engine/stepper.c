#include "engine/stepper.h"

#include <math.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "engine/draws.h"
#include "engine/system.h"

_Static_assert((int)ST_PLANS_IN_FLIGHT == (int)ST_STEPS_IN_FLIGHT, "a plan is one step");

typedef struct {
    double monotonic_s, epoch_s;
} instant;

typedef struct {
    st_event *event;
    instant queued, ended;
    bool succeeded;
    st_error failure;
} flight;

struct st_stepper {
    st_rank *rank;
    st_batcher *batcher;
    const st_tokenizer *tokenizer;
    st_report *report;
    st_batch_sequence *sequences;
    st_sample_request *requests;
    st_draws *draws;
    const st_plan *unsampled; /* its forward pass is queued, and its draws wait for their masks */

    flight flights[ST_STEPS_IN_FLIGHT]; /* step i uses this and the rank's results at i % count */
    uint64_t retired;
    instant last_end;

    pthread_t waiter;
    int ended_fd;
    pthread_mutex_t lock; /* for what follows */
    pthread_cond_t changed;
    uint64_t queued, ended;
    bool closing;
};

static instant now(void) {
    return (instant){st_clock_monotonic_s(), st_clock_epoch_s()};
}

static void *wait_for_steps(void *context) {
    st_stepper *stepper = context;
    st_device *device = stepper->rank->device;
    for (;;) {
        pthread_mutex_lock(&stepper->lock);
        while (stepper->ended == stepper->queued && !stepper->closing)
            pthread_cond_wait(&stepper->changed, &stepper->lock);
        bool idle = stepper->ended == stepper->queued;
        flight *step = &stepper->flights[stepper->ended % ST_STEPS_IN_FLIGHT];
        pthread_mutex_unlock(&stepper->lock);
        if (idle)
            return NULL;
        step->succeeded = device->kernels->event_wait(device, step->event, &step->failure);
        step->ended = now();
        pthread_mutex_lock(&stepper->lock);
        stepper->ended++;
        pthread_mutex_unlock(&stepper->lock);
        eventfd_write(stepper->ended_fd, 1);
    }
}

st_stepper *st_stepper_create(st_rank *rank, st_batcher *batcher, const st_tokenizer *tokenizer,
                              st_report *report) {
    st_stepper *stepper = st_alloc(1, sizeof *stepper);
    *stepper = (st_stepper){
        .rank = rank,
        .batcher = batcher,
        .tokenizer = tokenizer,
        .report = report,
        .sequences = st_alloc(rank->spec.max_sequences, sizeof *stepper->sequences),
        .requests = st_alloc(rank->spec.max_sequences, sizeof *stepper->requests),
        .ended_fd = st_system_wake_fd(),
    };
    stepper->draws = st_draws_create(rank->device, &rank->spec, tokenizer, stepper->ended_fd);
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++)
        stepper->flights[i].event = rank->device->kernels->event_create(rank->device);
    pthread_mutex_init(&stepper->lock, NULL);
    pthread_cond_init(&stepper->changed, NULL);
    stepper->waiter = st_system_start_thread("step-waiter", wait_for_steps, stepper);
    return stepper;
}

void st_stepper_free(st_stepper *stepper) {
    pthread_mutex_lock(&stepper->lock);
    stepper->closing = true;
    pthread_mutex_unlock(&stepper->lock);
    pthread_cond_signal(&stepper->changed);
    pthread_join(stepper->waiter, NULL);
    st_draws_free(stepper->draws);
    while (st_batcher_oldest(stepper->batcher))
        st_batcher_retire(stepper->batcher, 0);
    st_device *device = stepper->rank->device;
    for (int i = 0; i < ST_STEPS_IN_FLIGHT; i++)
        device->kernels->event_free(device, stepper->flights[i].event);
    pthread_cond_destroy(&stepper->changed);
    pthread_mutex_destroy(&stepper->lock);
    close(stepper->ended_fd);
    free(stepper->sequences);
    free(stepper->requests);
    free(stepper);
}

int st_stepper_fd(const st_stepper *stepper) {
    return stepper->ended_fd;
}

static void queue_forward(st_stepper *stepper, const st_plan *plan) {
    for (uint32_t i = 0; i < plan->count; i++) {
        const st_plan_entry *entry = &plan->entries[i];
        const st_job *job = st_job_of(entry->run);
        stepper->sequences[i] = (st_batch_sequence){
            .cached = entry->cached,
            .rows = entry->rows,
            .outputs = entry->scores + entry->draws,
            .tokens = entry->cached < job->run.length ? job->tokens + entry->cached : NULL,
            .slot = job->run.slot,
            .blocks = job->run.blocks,
        };
    }
    st_rank_forward(stepper->rank, stepper->sequences, plan->count);
}

static void queue_draws(st_stepper *stepper, const st_plan *plan, st_sample_result *results) {
    st_rank *rank = stepper->rank;
    const st_kernels *kernels = rank->device->kernels;
    for (uint32_t i = 0; i < plan->count; i++) {
        const st_plan_entry *entry = &plan->entries[i];
        const st_job *job = st_job_of(entry->run);
        if (entry->first_draw) {
            st_sampler_history history = st_job_history(job);
            kernels->sampler_reset(rank->sampler, job->run.slot, &history);
        }
    }
    uint32_t count = st_draws_list(stepper->draws, plan, stepper->requests);
    if (count > 0)
        kernels->sample(rank->sampler, results, rank->forward.logits, stepper->requests, count);
}

void st_stepper_queue(st_stepper *stepper) {
    st_rank *rank = stepper->rank;
    for (;;) {
        uint64_t index = stepper->queued % ST_STEPS_IN_FLIGHT;
        if (!stepper->unsampled) {
            stepper->unsampled = st_batcher_plan(stepper->batcher);
            if (!stepper->unsampled)
                return;
            stepper->flights[index].queued = now();
            queue_forward(stepper, stepper->unsampled);
        }
        /* The next forward pass reads these tokens and overwrites their logits, so it waits too. */
        if (!st_draws_ready(stepper->draws, stepper->unsampled))
            return;
        queue_draws(stepper, stepper->unsampled, rank->results[index]);
        stepper->unsampled = NULL;
        rank->device->kernels->event_record(rank->device, stepper->flights[index].event);
        pthread_mutex_lock(&stepper->lock);
        stepper->queued++;
        pthread_mutex_unlock(&stepper->lock);
        pthread_cond_signal(&stepper->changed);
    }
}

static void retire_entry(st_stepper *stepper, const st_plan_entry *entry,
                         const st_sample_result *drawn, instant began, instant ended) {
    st_run *run = entry->run;
    st_job *job = st_job_of(run);
    bool in_prompt = run->length == run->prompt_length;
    st_job_reach(job, in_prompt ? ST_EVENT_CONTEXT_BEGIN : ST_EVENT_DECODING_BEGIN, began.epoch_s,
                 stepper->report);
    for (uint32_t i = 0; i < entry->scores; i++) {
        if (!st_job_take_score(job, st_plan_entry_first_position(entry) + i, drawn++,
                               stepper->report)) {
            st_batcher_reject(stepper->batcher, run);
            return;
        }
    }
    if (!entry->draws)
        return;
    bool ends = st_job_take_token(job, drawn, stepper->tokenizer, stepper->report);
    bool stays = !ends && run->length + 1 < run->limit;
    if (in_prompt)
        st_job_reach(job, stays ? ST_EVENT_MIGRATION_END : ST_EVENT_CONTEXT_END, ended.epoch_s,
                     stepper->report);
    st_batcher_accept(stepper->batcher, run, ends);
}

static void retire_step(st_stepper *stepper, const flight *step, const st_sample_result *drawn) {
    const st_plan *plan = st_batcher_oldest(stepper->batcher);
    instant began = {fmax(step->queued.monotonic_s, stepper->last_end.monotonic_s),
                     fmax(step->queued.epoch_s, stepper->last_end.epoch_s)};
    for (uint32_t i = 0; i < plan->count; i++) {
        const st_plan_entry *entry = &plan->entries[i];
        if (st_batcher_wants_token(entry->run))
            retire_entry(stepper, entry, drawn, began, step->ended);
        drawn += entry->scores + entry->draws;
    }
    st_batcher_retire(stepper->batcher, step->ended.monotonic_s - began.monotonic_s);
    stepper->last_end = step->ended;
}

bool st_stepper_retire(st_stepper *stepper, st_error *error) {
    eventfd_t ignored = 0;
    eventfd_read(stepper->ended_fd, &ignored);
    pthread_mutex_lock(&stepper->lock);
    uint64_t ended = stepper->ended;
    pthread_mutex_unlock(&stepper->lock);
    for (; stepper->retired < ended; stepper->retired++) {
        uint64_t index = stepper->retired % ST_STEPS_IN_FLIGHT;
        const flight *step = &stepper->flights[index];
        if (!step->succeeded)
            return st_fail(error, "%s", step->failure.message);
        retire_step(stepper, step, stepper->rank->results[index]);
    }
    return true;
}
