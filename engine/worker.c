#include "engine/worker.h"

#include <errno.h>
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/kv/migration.h"
#include "engine/kv/swapper.h"
#include "engine/step/executor.h"
#include "engine/step/nominal_costs.h"
#include "engine/step/warm_up.h"
#include "engine/watchdog.h"
#include "scheduler/worker/handoff.h"

enum { DEFAULT_DRAFTS = 7 }; /* with the sequence's own row they fill a CPU's tile */
enum { WATCH_FRONT, WATCH_STEPS, WATCH_SWAPS, WATCH_MIGRATION };

typedef struct {
    st_front_socket *front;
    st_tokenizer *tokenizer;
    st_rank *rank;
    st_cost_model *costs;
    st_scheduler *scheduler;
    st_speculation speculation;
    st_proposer *proposer; /* or NULL */
    st_executor *executor;
    st_swapper *swapper;
    st_migration *migration;
    st_watchdog *watchdog;
    st_hashing hashing;
    st_report report;
    st_poll_list watches;
    double ttft_s, tpot_s;
    uint32_t rejoins;
    bool rejoining;
} worker;

static st_proposer *proposer_of(const st_rank *rank, st_speculation method) {
    if (rank->drafter)
        return st_drafter_proposer(rank->drafter);
    return method == ST_SPECULATION_NGRAM ? st_ngram_proposer() : NULL;
}

static st_draft_options draft_options(const st_config *config, const st_rank *rank) {
    uint32_t least = config->speculation.min_drafts, most = config->speculation.max_drafts;
    most = most ? most : ST_MAX(least, DEFAULT_DRAFTS);
    if (rank->drafter)
        most = ST_MIN(most, st_drafter_most_drafts(rank->drafter));
    return (st_draft_options){least, most, !rank->on_cpu,
                              rank->drafter ? st_drafter_costs(rank->drafter) : NULL,
                              st_nominal_costs_of(&rank->model, rank->slice.layout.tensor_parallel,
                                                  rank->drafter ? &rank->drafter_model : NULL)};
}

static st_batcher_options batcher_options(const st_config *config, const st_rank *rank,
                                          double single_step_s) {
    st_batcher_options options = {.max_rows = rank->spec.max_rows,
                                  .max_sequences = rank->spec.max_sequences,
                                  .tile_rows = rank->tile_rows,
                                  .ttft_s = INFINITY,
                                  .tpot_s = INFINITY,
                                  .stages = rank->slice.layout.pipeline_parallel};
    if (!config->slo.enabled) {
        st_log(ST_LOG_INFO, "one sequence's step takes %.2f ms; scheduling for throughput alone",
               single_step_s * 1e3);
        return options;
    }
    st_batcher_set_objectives(&options, config->slo.ttft_ms / 1e3, config->slo.tpot_ms / 1e3,
                              single_step_s);
    st_log(ST_LOG_INFO,
           "one sequence's step takes %.2f ms; the objectives are TPOT %.2f ms and TTFT %.1f ms",
           single_step_s * 1e3, options.tpot_s * 1e3, options.ttft_s * 1e3);
    return options;
}

static void announce(worker *self) {
    const st_device *device = self->rank->device;
    st_message loaded = {.type = ST_MESSAGE_LOADED,
                         .loaded = {.backend = st_str_from(device->backend),
                                    .weights = st_str_from(self->rank->weights),
                                    .transport = st_str_from(device->kernels->link->transport),
                                    .address = st_listener_address(self->rank->listener),
                                    .pages = self->rank->pool.pages,
                                    .ttft_s = self->ttft_s,
                                    .tpot_s = self->tpot_s,
                                    .throughput = st_batcher_throughput(self->scheduler->batcher),
                                    .rejoins = self->rejoins,
                                    .speculation = self->speculation}};
    st_front_socket_send(self->front, &loaded);
}

static void log_loading(const st_rank *rank) {
    const st_device *device = rank->device;
    const st_kv_pool *pool = &rank->pool;
    st_log(ST_LOG_INFO, "loaded in %s on %s (%s), with %u KV blocks of %u tokens (%.2f GiB)",
           rank->weights, device->backend, device->name, pool->pages / rank->spec.lanes,
           rank->spec.block_tokens, (double)st_kv_pool_bytes(pool) / (1 << 30));
    if (rank->drafter)
        st_log(ST_LOG_INFO, "drafting with the method \"%s\", whose cache takes %.2f GiB more",
               st_speculation_name(rank->drafter_model.method),
               (double)(pool->pages * rank->drafter_page_bytes) / (1 << 30));
}

static bool is_linked(void *context, st_peer_id peer) {
    const worker *self = context;
    return st_migration_is_linked(self->migration, peer);
}

static bool start(worker *self, const st_config *config, st_worker_key key,
                  const st_rank_place *place, const char *folder, st_error *error) {
    self->tokenizer = st_tokenizer_load(folder, error);
    if (!self->tokenizer)
        return false;
    self->rank = st_rank_open(config, place, folder, error);
    double single_step_s = 0;
    if (!self->rank || !st_warm_up(self->rank, self->costs, &single_step_s, error) ||
        (self->rank->drafter && !st_drafter_warm_up(self->rank->drafter, error)))
        return false;
    st_rank *rank = self->rank;
    self->watchdog = st_watchdog_create(
        rank->step_timeout_s,
        "if a step can take that long, raise limits.step_timeout_s or lower batch.rows");
    st_batcher_options options = batcher_options(config, rank, single_step_s);
    self->speculation = place->speculation;
    self->proposer = proposer_of(rank, place->speculation);
    if (self->proposer)
        options.drafts = draft_options(config, rank);
    self->ttft_s = options.ttft_s;
    self->tpot_s = options.tpot_s;
    self->scheduler = st_scheduler_create(rank->pool.plan.layout, rank->pool.pages, self->costs,
                                          options, (st_peer_links){is_linked, self});
    self->executor = st_executor_create(rank, self->scheduler, self->tokenizer, self->proposer,
                                        &self->report, error);
    if (!self->executor)
        return false;
    self->swapper = st_swapper_create(rank, self->scheduler->queues, config->cache.host_gib,
                                      &self->report.stats, error);
    if (!self->swapper)
        return false;
    self->migration = st_migration_create(
        (st_migration_context){key, rank, self->scheduler, &self->report, self->front});
    log_loading(rank);
    announce(self);
    return true;
}

static void free_released_states(worker *self) {
    for (st_worker_sequence *seq; (seq = st_scheduler_collect(self->scheduler));)
        st_sequence_state_free(st_sequence_state_of(seq));
}

static void stop_scheduling(worker *self) {
    if (self->migration)
        st_migration_free(self->migration);
    if (self->swapper)
        st_swapper_free(self->swapper);
    if (self->executor)
        st_executor_stop(self->executor);
    st_scheduler_stop(self->scheduler);
    free_released_states(self);
    if (self->executor)
        st_executor_free(self->executor);
    st_scheduler_free(self->scheduler);
}

static void stop(worker *self) {
    if (self->watchdog)
        st_watchdog_free(self->watchdog);
    if (self->scheduler)
        stop_scheduling(self);
    if (self->rank)
        st_rank_close(self->rank);
    if (self->tokenizer)
        st_tokenizer_free(self->tokenizer);
    st_cost_model_free(self->costs);
    st_block_hasher_free(self->hashing.hasher);
    st_report_free(&self->report);
    free(self->watches.items);
}

/* The front has checked all this. Kernels trust their input, so it is not taken on trust here. */
static bool check_sequence(const worker *self, const st_sequence_spec *sequence, st_error *error) {
    const st_step_spec *spec = &self->rank->spec;
    uint64_t length = (uint64_t)sequence->prompt_count + sequence->max_tokens;
    if (length > spec->max_context ||
        !st_block_manager_can_ever_fit(self->scheduler->manager, (uint32_t)length))
        return st_fail(error, "the front submitted a sequence that can never fit");
    if (sequence->hash_count > sequence->token_count / spec->block_tokens)
        return st_fail(error, "the front hashed blocks that the sequence does not fill");
    bool known = true;
    for (uint32_t i = 0; i < sequence->token_count; i++)
        known &= (uint32_t)sequence->tokens[i] < spec->vocabulary;
    for (uint32_t i = 0; i < sequence->bias_count; i++)
        known &= (uint32_t)sequence->biases[i].token < spec->vocabulary;
    return known || st_fail(error, "the front submitted a token that the model does not have");
}

static bool submit(worker *self, const st_submit_message *message, st_error *error) {
    if (!check_sequence(self, &message->sequence, error))
        return false;
    st_sequence_state *state = st_sequence_state_create(message, self->tokenizer, &self->hashing,
                                                        st_executor_masks(self->executor));
    state->sampling.logprobs =
        ST_MIN(state->sampling.logprobs, (int32_t)self->rank->spec.vocabulary);
    st_scheduler_submit(self->scheduler, &state->seq);
    return true;
}

static void begin_rejoining(worker *self, const st_rejoin_message *message) {
    st_migration_begin_life(self->migration, message->worker);
    st_scheduler_cancel_all(self->scheduler);
    st_mask_builder_drop_texts(st_executor_masks(self->executor));
    st_block_hasher_free(self->hashing.hasher);
    self->hashing.hasher = st_block_hasher_create(&message->cache_key);
    self->rejoins = message->count;
    self->rejoining = true;
}

static bool obey(worker *self, const st_message *message, st_error *error) {
    switch (message->type) {
    case ST_MESSAGE_SUBMIT:
        return submit(self, &message->submit, error);
    case ST_MESSAGE_CANCEL:
        st_scheduler_cancel(self->scheduler, message->cancel.id, message->cancel.attempt);
        return true;
    case ST_MESSAGE_DRAIN:
        st_scheduler_drain(self->scheduler, message->drain.key.id, message->drain.key.attempt,
                           st_peer_id_of(message->drain.to));
        return true;
    case ST_MESSAGE_FLUSH:
        st_queues_flush_cache(self->scheduler->queues);
        self->report.stats.flushes++;
        return true;
    case ST_MESSAGE_FORGET:
        st_queues_forget(self->scheduler->queues, message->forget.request, message->forget.hashes,
                         message->forget.hash_count);
        return true;
    case ST_MESSAGE_CONSTRAINT:
        st_mask_builder_keep_text(st_executor_masks(self->executor), &message->constraint);
        return true;
    case ST_MESSAGE_REJOIN:
        begin_rejoining(self, &message->rejoin);
        return true;
    case ST_MESSAGE_CONNECT:
        st_migration_connect(self->migration, message->connect.peer, message->connect.address);
        return true;
    case ST_MESSAGE_LINK:
        if (!message->link.up)
            st_migration_forget(self->migration, message->link.peer);
        return true;
    default:
        return st_fail(error, "the front sent message %d out of turn", message->type);
    }
}

static bool obey_front(worker *self, st_error *error) {
    for (;;) {
        st_message message;
        st_read_status status = st_front_socket_next(self->front, &message, error);
        if (status != ST_READ_MESSAGE)
            return status == ST_READ_MORE;
        if (!obey(self, &message, error))
            return false;
    }
}

static void count_stats(worker *self) {
    const st_block_manager *manager = self->scheduler->manager;
    const st_queues *queues = self->scheduler->queues;
    st_worker_stats *stats = &self->report.stats;
    uint32_t blocks = manager->pages / manager->lanes; /* users count pages in these */
    stats->blocks_used =
        ST_MIN(ST_CEIL_DIV(st_page_pool_used(manager->pool), manager->lanes), blocks);
    stats->blocks_cached =
        ST_MIN(st_page_pool_cached(manager->pool) / manager->lanes, blocks - stats->blocks_used);
    stats->blocks_free = blocks - stats->blocks_cached - stats->blocks_used;
    stats->waiting = queues->seqs[ST_SEQ_WAITING].count;
    stats->running = 0;
    for (int state = ST_SEQ_WAITING + 1; state < ST_SEQ_RELEASED; state++)
        stats->running += queues->seqs[state].count;
    stats->preemptions = queues->preemptions;
    st_experts_usage experts = st_forward_experts_usage(&self->rank->forward);
    stats->expert_layer_runs = experts.runs;
    stats->experts_read = experts.experts_read;
    stats->drafted_tokens = queues->drafted_tokens;
    stats->accepted_drafts = queues->accepted_drafts;
    stats->host_blocks = manager->host_pages / manager->lanes;
    stats->host_blocks_cached =
        (st_page_pool_cached(manager->host) + st_page_pool_used(manager->host)) / manager->lanes;
    stats->throughput = st_batcher_throughput(self->scheduler->batcher);
    stats->throughput.received_blocks_per_s = st_migration_throughput(self->migration);
}

static void send_report(worker *self) {
    st_queues *queues = self->scheduler->queues;
    count_stats(self);
    for (st_block_change change; st_block_manager_next_change(queues->manager, &change);)
        if (self->hashing.reuses)
            ST_PUSH(&self->report.changes, change);
    for (size_t i = 0; i < queues->handovers.count; i++) {
        st_handover handover = queues->handovers.items[i];
        ST_PUSH(&self->report.handovers,
                (st_handover_report){st_sequence_key_of(handover.seq), handover.has_blocks});
    }
    queues->handovers.count = 0;
    st_report_send(&self->report, self->front);
}

/* Another front may reuse the old one's ids, so nothing of the old life may be reported later. */
static void finish_rejoining(worker *self) {
    st_queues *queues = self->scheduler->queues;
    if (queues->seqs[ST_SEQ_ENDED].count > 0 || !TAILQ_EMPTY(&queues->transfers))
        return;
    st_queues_flush_cache(queues);
    for (st_block_change change; st_block_manager_next_change(queues->manager, &change);)
        continue;
    queues->preemptions = queues->drafted_tokens = queues->accepted_drafts = 0;
    self->report.stats = self->report.stats_sent = (st_worker_stats){0};
    self->rejoining = false;
    announce(self);
    send_report(self);
}

static void start_transfers(worker *self) {
    for (st_transfer *transfer; (transfer = st_transfer_next(self->scheduler->queues));) {
        if (st_transfer_is_local(transfer))
            st_swapper_start(self->swapper, transfer);
        else
            st_migration_start(self->migration, transfer);
    }
    st_migration_speak(self->migration);
}

static int poll_for(st_poll_list *watches, double timeout_s) {
    if (isinf(timeout_s))
        return poll(watches->items, watches->count, -1);
    struct timespec timeout = {(time_t)timeout_s, (long)(fmod(timeout_s, 1) * 1e9)};
    return ppoll(watches->items, watches->count, &timeout, NULL);
}

/* A thread that sleeps takes tens of microseconds to wake, which counts only after a short step. */
static int spin_for(st_poll_list *watches, double timeout_s) {
    static const double LONGEST_SPIN_S = 0.02;
    double spin_s = fmin(timeout_s, LONGEST_SPIN_S), end_s = st_clock_monotonic_s() + spin_s;
    int ready = 0;
    while ((ready = poll_for(watches, 0)) == 0 && st_clock_monotonic_s() < end_s)
        sched_yield();
    return ready ? ready : poll_for(watches, timeout_s - spin_s);
}

/* With a step in flight, only news of a step is progress. Otherwise every turn of the loop is. */
static bool wait_for_news(worker *self, st_error *error) {
    st_poll_list *watches = &self->watches;
    watches->count = 0;
    ST_PUSH(watches, st_front_socket_watch(self->front));
    ST_PUSH(watches, (struct pollfd){.fd = st_executor_fd(self->executor), .events = POLLIN});
    ST_PUSH(watches, (struct pollfd){.fd = st_swapper_fd(self->swapper), .events = POLLIN});
    int timeout_ms = st_migration_watch(self->migration, watches);
    double timeout_s =
        fmin(timeout_ms < 0 ? INFINITY : timeout_ms / 1e3, st_executor_timeout_s(self->executor));
    bool idle = !st_batcher_oldest(self->scheduler->batcher);
    if (idle)
        st_watchdog_feed(self->watchdog, false);
    int ready = st_executor_is_urgent(self->executor) ? spin_for(watches, timeout_s)
                                                      : poll_for(watches, timeout_s);
    if (ready < 0 && errno != EINTR)
        return st_fail(error, "cannot poll: %s", strerror(errno));
    if (idle || watches->items[WATCH_STEPS].revents)
        st_watchdog_feed(self->watchdog, true);
    return true;
}

static bool serve(worker *self, st_error *error) {
    st_watchdog_feed(self->watchdog, true);
    while (obey_front(self, error)) {
        st_migration_listen(self->migration);
        st_executor_queue(self->executor);
        start_transfers(self);
        send_report(self);
        free_released_states(self);
        if (self->rejoining)
            finish_rejoining(self);
        if (!wait_for_news(self, error))
            return false;
        const struct pollfd *watches = self->watches.items;
        st_migration_serve(self->migration, watches + WATCH_MIGRATION);
        if (watches[WATCH_SWAPS].revents && !st_swapper_serve(self->swapper, error))
            return false;
        if (watches[WATCH_STEPS].revents) {
            if (!st_executor_retire(self->executor, error))
                return false;
            /* An idle device gets its next step before the tokens go, unless a drafter's passes
             * would hold them up. */
            if (st_batcher_oldest(self->scheduler->batcher) || self->rank->drafter)
                send_report(self);
        }
        if (watches[WATCH_FRONT].revents && !st_front_socket_pump(self->front))
            return true;
    }
    return false;
}

bool st_worker_run(st_front_socket *front, const st_config *config, const st_setup_message *setup,
                   const st_rank_place *place, const char *model_folder) {
    st_error error;
    worker *self = st_alloc(1, sizeof *self);
    self->front = front;
    self->costs = st_cost_model_create();
    self->hashing = (st_hashing){st_block_hasher_create(&setup->cache_key),
                                 config->cache.block_tokens, config->cache.prefix_reuse};
    bool served =
        start(self, config, setup->worker, place, model_folder, &error) && serve(self, &error);
    /* Said before the clean-up, which a failed device may never let end. */
    if (!served)
        st_front_socket_send_failure(front, &error);
    stop(self);
    free(self);
    return served;
}
