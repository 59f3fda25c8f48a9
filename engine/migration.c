#include "engine/migration.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/link_thread.h"
#include "engine/system.h"
#include "scheduler/handoff.h"

enum { WATCH_LISTENER, WATCH_WAKE, WATCH_FIRST_CHANNEL };

/* One link with its socket. A dropped one stays until its thread has given every transfer back. */
typedef struct channel {
    st_link_thread *thread;
    int socket;
    bool sending;
    st_worker_key peer;
    enum { CHANNEL_OPENING, CHANNEL_UP, CHANNEL_DROPPED } state;
    st_buf unsent;          /* a receiver's grants */
    st_peer_frame incoming; /* the grant that a sender is reading */
    size_t incoming_length;
    struct channel *next;
} channel;

struct st_migration {
    st_migration_context context;
    int listener, wake_fd;
    st_buf address;
    channel *channels;
};

st_migration *st_migration_create(st_migration_context context, st_error *error) {
    st_buf address = {0};
    int listener = st_system_listen(&address, error);
    if (listener < 0)
        return NULL;
    st_migration *migration = st_alloc(1, sizeof *migration);
    *migration = (st_migration){context, listener, st_system_wake_fd(), address, NULL};
    return migration;
}

st_str st_migration_address(const st_migration *migration) {
    return st_buf_str(&migration->address);
}

static channel *find_channel(const st_migration *migration, st_peer_id peer, bool sending) {
    for (channel *link = migration->channels; link; link = link->next)
        if (link->state != CHANNEL_DROPPED && link->sending == sending &&
            st_peer_id_of(link->peer) == peer)
            return link;
    return NULL;
}

static void tell_front(st_migration *migration, st_worker_key peer, bool up) {
    st_message message = {.type = ST_MESSAGE_LINK, .link = {peer, up}};
    st_front_socket_send(migration->context.front, &message);
}

static void add_channel(st_migration *migration, int socket, bool sending, st_worker_key peer) {
    st_rank *rank = migration->context.rank;
    channel *link = st_alloc(1, sizeof *link);
    *link =
        (channel){.socket = socket, .sending = sending, .peer = peer, .next = migration->channels};
    link->thread = st_link_thread_start((st_link_thread_options){
        .device = rank->device,
        .cache = &rank->cache,
        .link = rank->link_count > 0 ? rank->links[--rank->link_count] : NULL,
        .socket = socket,
        .sending = sending,
        .self = migration->context.self,
        .peer = peer,
        .wake_fd = migration->wake_fd,
    });
    migration->channels = link;
}

static void drop_channel(st_migration *migration, channel *link) {
    if (!link || link->state == CHANNEL_DROPPED)
        return;
    if (link->state == CHANNEL_UP && link->sending)
        st_handoff_lose_receiver(migration->context.ledger, st_peer_id_of(link->peer));
    else if (link->state == CHANNEL_UP)
        st_handoff_lose_sender(migration->context.ledger, st_peer_id_of(link->peer));
    link->state = CHANNEL_DROPPED;
    st_link_thread_abort(link->thread);
}

/* Drops a link that the front still counts on. */
static void lose_channel(st_migration *migration, channel *link) {
    if (link->sending && link->state != CHANNEL_DROPPED)
        tell_front(migration, link->peer, false);
    drop_channel(migration, link);
}

static void log_failure(st_worker_key peer, const char *why) {
    if (peer.incarnation == 0)
        st_log(ST_LOG_WARNING, "a link from an unknown peer failed: %s", why);
    else
        st_log(ST_LOG_WARNING, "the link with w%u failed, so its blocks will be recomputed: %s",
               peer.index, why);
}

void st_migration_connect(st_migration *migration, st_worker_key peer, st_str address) {
    const channel *existing = find_channel(migration, st_peer_id_of(peer), true);
    if (existing) {
        if (existing->state == CHANNEL_UP)
            tell_front(migration, peer, true);
        return;
    }
    st_error error;
    int socket = st_system_connect(address, &error);
    if (socket >= 0) {
        add_channel(migration, socket, true, peer);
        return;
    }
    log_failure(peer, error.message);
    tell_front(migration, peer, false);
}

void st_migration_forget(st_migration *migration, st_worker_key peer) {
    drop_channel(migration, find_channel(migration, st_peer_id_of(peer), true));
    drop_channel(migration, find_channel(migration, st_peer_id_of(peer), false));
}

static st_peer_id if_linked(const st_migration *migration, st_peer_id peer, bool sending) {
    const channel *link = peer ? find_channel(migration, peer, sending) : NULL;
    return link && link->state == CHANNEL_UP ? peer : 0;
}

void st_migration_check_links(const st_migration *migration, st_run *run) {
    run->hand_to = if_linked(migration, run->hand_to, true);
    run->take_from = run->length > 1 ? if_linked(migration, run->take_from, false) : 0;
}

static void send_to_peer(channel *link, st_peer_message message) {
    st_peer_frame frame = st_peer_encode(message);
    st_buf_append(&link->unsent, &frame, sizeof frame);
    st_system_flush(link->socket, &link->unsent);
}

static st_transfer transfer_of(const st_ledger *ledger, st_job *job) {
    return (st_transfer){.run = &job->run,
                         .key = job->key,
                         .length = job->run.length,
                         .blocks = job->run.blocks,
                         .block_count = st_handoff_blocks(ledger, &job->run)};
}

void st_migration_grant(st_migration *migration) {
    st_ledger *ledger = migration->context.ledger;
    for (st_run *run; (run = st_handoff_grant(ledger));) {
        st_job *job = st_job_of(run);
        channel *link = find_channel(migration, run->take_from, false);
        ST_ASSERT(link);
        st_job_reach(job, ST_EVENT_MIGRATION_BEGIN, st_clock_epoch_s(), migration->context.report);
        st_link_thread_push(link->thread, transfer_of(ledger, job));
        send_to_peer(link,
                     (st_peer_message){.type = ST_PEER_GRANT, .blocks = {job->key, run->length}});
    }
}

static void answer_grant(st_migration *migration, channel *link, st_sequence_key key,
                         uint32_t length) {
    st_ledger *ledger = migration->context.ledger;
    st_job *job = st_job_table_find(migration->context.jobs, key.id, NULL);
    st_transfer answer = {.key = key, .length = length};
    if (job && job->key.attempt == key.attempt &&
        st_handoff_send(ledger, &job->run, st_peer_id_of(link->peer), length))
        answer = transfer_of(ledger, job);
    st_link_thread_push(link->thread, answer);
}

/* False when the link is lost. */
static bool read_grants(st_migration *migration, channel *link) {
    size_t length = 0;
    while (st_system_read(link->socket, (char *)&link->incoming + link->incoming_length,
                          sizeof link->incoming - link->incoming_length, &length)) {
        link->incoming_length += length;
        if (link->incoming_length < sizeof link->incoming)
            return true;
        link->incoming_length = 0;
        st_peer_message grant;
        st_error error = {"it spoke out of turn"};
        if (!st_peer_decode(&grant, link->incoming, &error) || grant.type != ST_PEER_GRANT) {
            log_failure(link->peer, error.message);
            return false;
        }
        answer_grant(migration, link, grant.blocks.key, grant.blocks.length);
    }
    return false;
}

static void serve_socket(st_migration *migration, channel *link, short events) {
    bool alive = link->sending ? read_grants(migration, link) : (events & ~POLLOUT) == 0;
    if (alive)
        st_system_flush(link->socket, &link->unsent);
    else
        lose_channel(migration, link);
}

/* A receiver counts the link as up before it says so, and so before its sender does. Hence blocks
 * are only ever held for a worker that will ask for them, or whose loss will be seen. */
static void bring_up(st_migration *migration, channel *link, st_worker_key peer) {
    if (link->sending) {
        tell_front(migration, peer, true);
    } else {
        drop_channel(migration, find_channel(migration, st_peer_id_of(peer), false));
        send_to_peer(link, (st_peer_message){.type = ST_PEER_READY});
    }
    link->peer = peer;
    link->state = CHANNEL_UP;
}

static void end_transfers(st_migration *migration, channel *link) {
    st_report *report = migration->context.report;
    for (st_transfer transfer; st_link_thread_pop(link->thread, &transfer);) {
        if (!transfer.run)
            continue;
        if (!link->sending && transfer.arrived) {
            report->stats.migrated_sequences++;
            report->stats.migrated_blocks += transfer.block_count;
            report->stats.migrated_bytes +=
                transfer.block_count * st_kv_block_bytes(&migration->context.rank->cache);
            st_job_reach(st_job_of(transfer.run), ST_EVENT_MIGRATION_END, transfer.ended_epoch_s,
                         report);
        }
        st_handoff_transfer_ended(migration->context.ledger, transfer.run, transfer.arrived);
    }
}

static void free_channel(st_migration *migration, channel *link) {
    st_rank *rank = migration->context.rank;
    st_link_thread_join(link->thread);
    end_transfers(migration, link);
    st_link *spare = st_link_thread_free(link->thread);
    if (spare && rank->link_count < ST_MAX_WARM_LINKS)
        rank->links[rank->link_count++] = spare;
    else if (spare)
        rank->device->kernels->link->free(spare);
    st_buf_free(&link->unsent);
    free(link);
}

static void serve_threads(st_migration *migration) {
    eventfd_t ignored = 0;
    eventfd_read(migration->wake_fd, &ignored);
    for (channel **place = &migration->channels, *link; (link = *place);) {
        st_link_status status = st_link_thread_status(link->thread);
        if (status.state == ST_LINK_CLOSED) {
            if (status.failure)
                log_failure(status.peer, status.failure->message);
            lose_channel(migration, link);
            *place = link->next;
            free_channel(migration, link);
            continue;
        }
        if (status.state == ST_LINK_OPEN && link->state == CHANNEL_OPENING)
            bring_up(migration, link, status.peer);
        end_transfers(migration, link);
        place = &link->next;
    }
}

static void accept_peer(st_migration *migration) {
    st_error error;
    int socket = st_system_accept(migration->listener, &error);
    if (socket >= 0)
        add_channel(migration, socket, false, (st_worker_key){0});
    else
        st_log(ST_LOG_WARNING, "%s", error.message);
}

void st_migration_watch(const st_migration *migration, st_poll_list *watches) {
    ST_PUSH(watches, (struct pollfd){.fd = migration->listener, .events = POLLIN});
    ST_PUSH(watches, (struct pollfd){.fd = migration->wake_fd, .events = POLLIN});
    for (const channel *link = migration->channels; link; link = link->next) {
        int events = (link->sending ? POLLIN : POLLRDHUP) | (link->unsent.length ? POLLOUT : 0);
        ST_PUSH(watches, (struct pollfd){.fd = link->state == CHANNEL_UP ? link->socket : -1,
                                         .events = (short)events});
    }
}

void st_migration_serve(st_migration *migration, const struct pollfd *watches) {
    const struct pollfd *watch = &watches[WATCH_FIRST_CHANNEL];
    for (channel *link = migration->channels; link; link = link->next, watch++)
        if (watch->revents)
            serve_socket(migration, link, watch->revents);
    if (watches[WATCH_WAKE].revents)
        serve_threads(migration);
    if (watches[WATCH_LISTENER].revents)
        accept_peer(migration);
}

void st_migration_free(st_migration *migration) {
    for (channel *link = migration->channels; link; link = link->next)
        drop_channel(migration, link);
    while (migration->channels) {
        channel *link = migration->channels;
        migration->channels = link->next;
        free_channel(migration, link);
    }
    close(migration->listener);
    close(migration->wake_fd);
    st_buf_free(&migration->address);
    free(migration);
}
