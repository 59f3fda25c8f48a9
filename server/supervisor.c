#include "server/supervisor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "server/shared_gpu.h"
#include "server/worker_process.h"

enum {
    TICK_MS = 250,
    FIRST_RETRY_MS = 250,
    LONGEST_RETRY_MS = 30000,
    STABLE_MS = 10000, /* after serving this long, a worker's earlier failures are forgotten */
    FIRST_LINK_TRIES = 3,
};

typedef struct {
    uint32_t failures;
    uint64_t due_ms;
} back_off;

typedef struct {
    enum { LINK_DOWN, LINK_CONNECTING, LINK_UP } state;
    back_off retry;
} worker_link;

typedef struct {
    st_supervisor *supervisor;
    st_worker_key key;
    st_role role;
    st_worker_process *process; /* NULL between lives */
    enum { WORKER_DOWN, WORKER_LOADING, WORKER_LOADED } state;
    uint64_t loaded_ms;
    back_off restart;
    char backend[16];
    st_buf address;
    uint32_t blocks;
    st_worker_stats stats, earlier; /* of this life, and the counters of those before it */
    worker_link *links;             /* from it, to each worker */
} supervised_worker;

struct st_supervisor {
    uv_loop_t *loop;
    st_config config; /* a shallow copy, whose max_context is resolved once all have loaded */
    const st_served_model *served;
    st_supervisor_watcher watcher;
    st_dispatcher *dispatcher;
    supervised_worker *workers;
    uint32_t count;
    uv_timer_t timer;
    enum { STARTING, RUNNING, FAILED, STOPPED } phase;
    char transport[16];
};

static uint64_t put_off(back_off *retry, uint64_t now_ms) {
    uint64_t delay_ms = (uint64_t)FIRST_RETRY_MS << ST_MIN(retry->failures, 16);
    delay_ms = ST_MIN(delay_ms, LONGEST_RETRY_MS);
    retry->failures++;
    retry->due_ms = now_ms + delay_ms;
    return delay_ms;
}

static void fail_start(st_supervisor *supervisor, const st_error *error) {
    supervisor->phase = FAILED;
    supervisor->watcher.failed(supervisor->watcher.context, error);
}

static bool wants_link(const supervised_worker *from, const supervised_worker *to) {
    return from->role == ST_ROLE_PREFILL && to->role != ST_ROLE_PREFILL;
}

static void connect_links(st_supervisor *supervisor, supervised_worker *from) {
    for (uint32_t i = 0; from->state == WORKER_LOADED && i < supervisor->count; i++) {
        const supervised_worker *to = &supervisor->workers[i];
        worker_link *link = &from->links[i];
        if (!wants_link(from, to) || to->state != WORKER_LOADED || link->state != LINK_DOWN ||
            uv_now(supervisor->loop) < link->retry.due_ms)
            continue;
        link->state = LINK_CONNECTING;
        st_worker_process_send(from->process,
                               &(st_message){.type = ST_MESSAGE_CONNECT,
                                             .connect = {to->key, st_buf_str(&to->address)}});
    }
}

static uint64_t pool_tokens(const supervised_worker *worker) {
    return (uint64_t)worker->blocks * worker->supervisor->config.cache.block_tokens;
}

static bool is_whole(const st_supervisor *supervisor) {
    for (uint32_t i = 0; i < supervisor->count; i++) {
        const supervised_worker *from = &supervisor->workers[i];
        if (from->state != WORKER_LOADED)
            return false;
        for (uint32_t to = 0; to < supervisor->count; to++)
            if (wants_link(from, &supervisor->workers[to]) && from->links[to].state != LINK_UP)
                return false;
    }
    return true;
}

static void finish_start_if_whole(st_supervisor *supervisor) {
    if (supervisor->phase != STARTING || !is_whole(supervisor))
        return;
    uint64_t longest = supervisor->served->model.max_positions;
    for (uint32_t i = 0; i < supervisor->count; i++)
        longest = ST_MIN(longest, pool_tokens(&supervisor->workers[i]));
    if (supervisor->config.max_context == 0)
        supervisor->config.max_context = (uint32_t)longest;
    supervisor->phase = RUNNING;
    supervisor->watcher.started(supervisor->watcher.context, supervisor->config.max_context);
}

static void take_loaded(supervised_worker *worker, const st_loaded_message *loaded) {
    st_supervisor *supervisor = worker->supervisor;
    worker->blocks = loaded->blocks;
    if (pool_tokens(worker) < supervisor->config.max_context) {
        st_error error;
        st_error_set(&error,
                     "max_context is %u, but its cache holds only %" PRIu64 " tokens; lower "
                     "max_context, or raise cache.blocks or cache.memory_fraction",
                     supervisor->config.max_context, pool_tokens(worker));
        st_worker_process_kill(worker->process, error.message);
        return;
    }
    worker->state = WORKER_LOADED;
    worker->loaded_ms = uv_now(supervisor->loop);
    worker->stats.blocks_free = loaded->blocks;
    st_buf_clear(&worker->address);
    st_buf_append_str(&worker->address, loaded->address);
    snprintf(worker->backend, sizeof worker->backend, "%.*s", ST_STR_ARGS(loaded->backend));
    for (uint32_t i = 0; i < supervisor->count; i++)
        if (wants_link(worker, &supervisor->workers[i]))
            snprintf(supervisor->transport, sizeof supervisor->transport, "%.*s",
                     ST_STR_ARGS(loaded->transport));
    st_log(ST_LOG_INFO, "w%u (%s) has loaded on %s, with %u blocks", worker->key.index,
           st_role_name(worker->role), worker->backend, worker->blocks);

    st_dispatcher_worker_up(supervisor->dispatcher, worker->key, worker->role);
    for (uint32_t i = 0; i < supervisor->count; i++)
        connect_links(supervisor, &supervisor->workers[i]);
    finish_start_if_whole(supervisor);
}

static void take_link(supervised_worker *worker, const st_link_message *news) {
    st_supervisor *supervisor = worker->supervisor;
    uint32_t from = worker->key.index, to = news->peer.index;
    if (to >= supervisor->count || worker->links[to].state == LINK_DOWN ||
        supervisor->workers[to].key.incarnation != news->peer.incarnation)
        return; /* about an earlier life, or a link that it did not open */
    worker_link *link = &worker->links[to];
    st_dispatcher_set_link(supervisor->dispatcher, from, to, news->up);
    if (news->up) {
        *link = (worker_link){.state = LINK_UP};
        finish_start_if_whole(supervisor);
        return;
    }
    link->state = LINK_DOWN;
    put_off(&link->retry, uv_now(supervisor->loop));
    st_log(ST_LOG_WARNING, "the link from w%u to w%u is down", from, to);
    if (supervisor->phase == STARTING && link->retry.failures == FIRST_LINK_TRIES) {
        st_error error;
        st_error_set(&error,
                     "w%u cannot open a %s link to w%u; mend the cause that it logged above, or "
                     "give the workers the role \"both\", which needs no link",
                     from, supervisor->transport, to);
        fail_start(supervisor, &error);
    }
}

static void on_message(void *context, const st_message *message) {
    supervised_worker *worker = context;
    bool loaded = worker->state == WORKER_LOADED;
    if (message->type == ST_MESSAGE_REPORT && loaded) {
        worker->stats = message->report.stats;
        st_dispatcher_report(worker->supervisor->dispatcher, worker->key.index, &message->report);
    } else if (message->type == ST_MESSAGE_LINK && loaded) {
        take_link(worker, &message->link);
    } else if (message->type == ST_MESSAGE_LOADED && !loaded) {
        take_loaded(worker, &message->loaded);
    } else {
        st_worker_process_kill(worker->process, "it sent a message out of turn, and was killed");
    }
}

static st_worker_stats with_counters_of(st_worker_stats stats, const st_worker_stats *other) {
    stats.preemptions += other->preemptions;
    stats.migrated_sequences += other->migrated_sequences;
    stats.migrated_blocks += other->migrated_blocks;
    stats.migrated_bytes += other->migrated_bytes;
    return stats;
}

static void drop_links(supervised_worker *lost) {
    st_supervisor *supervisor = lost->supervisor;
    for (uint32_t i = 0; i < supervisor->count; i++) {
        supervised_worker *peer = &supervisor->workers[i];
        lost->links[i] = peer->links[lost->key.index] = (worker_link){0};
        if (peer->state == WORKER_LOADED && (wants_link(lost, peer) || wants_link(peer, lost)))
            st_worker_process_send(
                peer->process, &(st_message){.type = ST_MESSAGE_LINK, .link = {lost->key, false}});
    }
}

static void on_lost(void *context) {
    supervised_worker *worker = context;
    st_supervisor *supervisor = worker->supervisor;
    bool was_loaded = worker->state == WORKER_LOADED;
    worker->state = WORKER_DOWN;
    worker->earlier = with_counters_of(worker->earlier, &worker->stats);
    worker->stats = (st_worker_stats){0};
    worker->blocks = 0;
    if (!was_loaded || supervisor->phase == STOPPED)
        return;
    if (uv_now(supervisor->loop) - worker->loaded_ms >= STABLE_MS)
        worker->restart.failures = 0;
    drop_links(worker);
    st_dispatcher_worker_down(supervisor->dispatcher, worker->key.index);
}

/* Restarting waits for this, and not for `lost`, so that the old process's memory is free. */
static void on_ended(void *context, const char *why, bool crashed) {
    (void)crashed;
    supervised_worker *worker = context;
    st_supervisor *supervisor = worker->supervisor;
    worker->process = NULL;
    if (supervisor->phase == STARTING) {
        st_error error;
        st_error_set(&error, "worker w%u failed to start: %s", worker->key.index, why);
        fail_start(supervisor, &error);
    } else if (supervisor->phase == RUNNING) {
        uint64_t delay_ms = put_off(&worker->restart, uv_now(supervisor->loop));
        st_log(ST_LOG_WARNING, "w%u is down, and restarts in %g s: %s", worker->key.index,
               (double)delay_ms / 1000, why);
    }
}

static void start_worker(st_supervisor *supervisor, supervised_worker *worker) {
    st_error error;
    worker->key.incarnation++;
    worker->process = st_worker_process_start(
        supervisor->loop, &supervisor->config, worker->key.index,
        (st_worker_watcher){on_message, on_lost, on_ended, worker}, &error);
    if (!worker->process) {
        on_ended(worker, error.message, false);
        return;
    }
    worker->state = WORKER_LOADING;
    st_buf config = {0};
    st_config_write(&supervisor->config, &config);
    st_setup_message setup = {worker->key, st_buf_str(&config),
                              st_str_from(supervisor->served->folder), supervisor->served->cache_key};
    st_worker_process_send(worker->process,
                           &(st_message){.type = ST_MESSAGE_SETUP, .setup = setup});
    st_buf_free(&config);
}

static void on_tick(uv_timer_t *timer) {
    st_supervisor *supervisor = timer->data;
    for (uint32_t i = 0; i < supervisor->count; i++) {
        supervised_worker *worker = &supervisor->workers[i];
        if (supervisor->phase == RUNNING && !worker->process &&
            uv_now(supervisor->loop) >= worker->restart.due_ms)
            start_worker(supervisor, worker);
        connect_links(supervisor, worker);
    }
    st_dispatcher_check_time(supervisor->dispatcher);
}

static void send_to_worker(void *context, uint32_t worker, const st_message *message) {
    const st_supervisor *supervisor = context;
    st_worker_process_send(supervisor->workers[worker].process, message);
}

st_supervisor *st_supervisor_create(uv_loop_t *loop, const st_config *config,
                                    const st_served_model *served, st_supervisor_watcher watcher) {
    st_supervisor *supervisor = st_alloc(1, sizeof *supervisor);
    *supervisor = (st_supervisor){
        .loop = loop,
        .config = *config,
        .served = served,
        .watcher = watcher,
        .dispatcher =
            st_dispatcher_create(config, served, (st_worker_sender){send_to_worker, supervisor}),
        .workers = st_alloc(config->worker_count, sizeof(supervised_worker)),
        .count = config->worker_count,
        .transport = "none",
    };
    for (uint32_t i = 0; i < supervisor->count; i++)
        supervisor->workers[i] =
            (supervised_worker){.supervisor = supervisor,
                                .key.index = i,
                                .role = config->workers[i].role,
                                .links = st_alloc(supervisor->count, sizeof(worker_link))};
    uv_timer_init(loop, &supervisor->timer);
    supervisor->timer.data = supervisor;
    return supervisor;
}

void st_supervisor_start(st_supervisor *supervisor) {
    st_shared_gpu_warn(&supervisor->config);
    uv_timer_start(&supervisor->timer, on_tick, TICK_MS, TICK_MS);
    for (uint32_t i = 0; supervisor->phase == STARTING && i < supervisor->count; i++)
        start_worker(supervisor, &supervisor->workers[i]);
}

void st_supervisor_stop(st_supervisor *supervisor) {
    supervisor->phase = STOPPED;
    uv_close((uv_handle_t *)&supervisor->timer, NULL);
    for (uint32_t i = 0; i < supervisor->count; i++) {
        supervised_worker *worker = &supervisor->workers[i];
        if (worker->state == WORKER_LOADING)
            st_worker_process_kill(worker->process, "it was not needed");
        else if (worker->state == WORKER_LOADED)
            st_worker_process_stop(worker->process);
    }
}

void st_supervisor_free(st_supervisor *supervisor) {
    for (uint32_t i = 0; i < supervisor->count; i++) {
        st_buf_free(&supervisor->workers[i].address);
        free(supervisor->workers[i].links);
    }
    st_dispatcher_free(supervisor->dispatcher);
    free(supervisor->workers);
    free(supervisor);
}

st_dispatcher *st_supervisor_dispatcher(const st_supervisor *supervisor) {
    return supervisor->dispatcher;
}

/* Of a link's two ends, it is the one that loaded last that is not ready without it. */
static bool is_connecting(const st_supervisor *supervisor, const supervised_worker *worker) {
    for (uint32_t i = 0; i < supervisor->count; i++) {
        const supervised_worker *peer = &supervisor->workers[i];
        if (worker->loaded_ms >= peer->loaded_ms &&
            (worker->links[i].state == LINK_CONNECTING ||
             peer->links[worker->key.index].state == LINK_CONNECTING))
            return true;
    }
    return false;
}

st_worker_status st_supervisor_worker(const st_supervisor *supervisor, uint32_t worker) {
    const supervised_worker *self = &supervisor->workers[worker];
    const char *state = self->state == WORKER_DOWN ? "down" : "starting";
    if (self->state == WORKER_LOADED && !is_connecting(supervisor, self))
        state = "ready";
    const int *pids = NULL;
    uint32_t pid_count = self->process ? st_worker_process_ids(self->process, &pids) : 0;
    return (st_worker_status){
        .state = state,
        .backend = self->backend[0] ? self->backend : NULL,
        .pids = pids,
        .pid_count = pid_count,
        .blocks = self->blocks,
        .restarts = ST_MAX(self->key.incarnation, 1) - 1,
        .stats = with_counters_of(self->stats, &self->earlier),
    };
}

const char *st_supervisor_transport(const st_supervisor *supervisor) {
    return supervisor->transport;
}
