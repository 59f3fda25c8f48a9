#include "engine/kv/migration.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "engine/kv/protocol.h"
#include "engine/system.h"

enum { WATCH_LISTENER, WATCH_WAKE, WATCH_FIRST_LINK };
enum { READ_BYTES = 1 << 16, ANSWER_TIMEOUT_S = 30, DEADLINE_CHECK_MS = 1000 };

static const st_hello PEER_HELLO = {.purpose = ST_HELLO_PEER};

/* A dropped one stays until its KV channel has closed and given every transfer back. */
typedef struct peer_link {
    enum { LINK_GREETING, LINK_OPENING, LINK_UP, LINK_DROPPED } state;
    int socket;
    st_rank_handshake handshake; /* with the peer's listener, while it is `dialling` */
    bool dialling;
    st_worker_key peer; /* the end that accepts learns it from the greeting */
    bool watched;       /* by the front */
    uint64_t ticket;
    st_kv_protocol protocol;
    st_message_reader *reader;
    st_peer_message message;
    bool message_waits;
    double quiet_since_s; /* while a message is expected */
    struct peer_link *next;
} peer_link;

struct st_migration {
    st_migration_context context;
    st_kv_protocol_context shared;
    int wake_fd;
    peer_link *links;
};

st_migration *st_migration_create(st_migration_context context) {
    st_migration *migration = st_alloc(1, sizeof *migration);
    *migration = (st_migration){
        .context = context,
        .shared = {.scheduler = context.scheduler,
                   .report = context.report,
                   .page_bytes = st_rank_page_bytes(context.rank)},
        .wake_fd = st_system_wake_fd(),
    };
    return migration;
}

static peer_link *find_link(const st_migration *migration, st_peer_id peer) {
    for (peer_link *link = migration->links; peer && link; link = link->next)
        if (link->state != LINK_DROPPED && st_peer_id_of(link->peer) == peer)
            return link;
    return NULL;
}

/* The end that accepts may see its KV channel open a moment after the front has heard of that. */
bool st_migration_is_linked(const st_migration *migration, st_peer_id peer) {
    const peer_link *link = find_link(migration, peer);
    return link && link->state != LINK_GREETING;
}

static void tell_front(st_migration *migration, st_worker_key peer, bool up) {
    st_message message = {.type = ST_MESSAGE_LINK, .link = {peer, up}};
    st_front_socket_send(migration->context.front, &message);
}

static peer_link *add_link(st_migration *migration, int socket, bool dials) {
    peer_link *link = st_alloc(1, sizeof *link);
    *link = (peer_link){.socket = socket,
                        .protocol = {.context = &migration->shared, .dials = dials},
                        .reader = st_message_reader_create(),
                        .quiet_since_s = st_clock_monotonic_s(),
                        .next = migration->links};
    migration->links = link;
    return link;
}

static void drop_link(st_migration *migration, peer_link *link) {
    if (!link || link->state == LINK_DROPPED)
        return;
    if (link->state != LINK_GREETING)
        st_handoff_lose_peer(migration->context.scheduler->queues, link->protocol.peer);
    link->state = LINK_DROPPED;
    shutdown(link->socket, SHUT_RDWR);
    st_kv_protocol_give_up(&link->protocol, false);
    if (link->protocol.channel)
        st_kv_channel_abort(link->protocol.channel);
    eventfd_write(migration->wake_fd, 1);
}

static void log_failure(st_worker_key peer, const char *why) {
    if (peer.incarnation == 0)
        st_log(ST_LOG_WARNING, "a link from an unknown peer failed: %s", why);
    else
        st_log(ST_LOG_WARNING, "the link with w%u failed, so its blocks will be recomputed: %s",
               peer.index, why);
}

/* Drops a link that the front may still count on. `why` is NULL if the peer has only hung up. */
static void lose_link(st_migration *migration, peer_link *link, const char *why) {
    if (link->state == LINK_DROPPED)
        return;
    if (why)
        log_failure(link->peer, why);
    if (link->watched)
        tell_front(migration, link->peer, false);
    drop_link(migration, link);
}

static void greet(st_migration *migration, peer_link *link) {
    st_peer_message greeting = {link->protocol.dials ? ST_PEER_HELLO : ST_PEER_WELCOME,
                                .greeting = {migration->context.self, link->peer,
                                             migration->shared.page_bytes, link->ticket,
                                             st_kv_channel_address(migration->context.rank)}};
    st_peer_encode(&link->protocol.unsent, &greeting);
}

void st_migration_connect(st_migration *migration, st_worker_key peer, st_str address) {
    peer_link *link = find_link(migration, st_peer_id_of(peer));
    if (link) {
        link->watched = true;
        if (link->state == LINK_UP)
            tell_front(migration, peer, true);
        return;
    }
    st_error error;
    st_rank_handshake handshake;
    if (!st_listener_begin_dial(migration->context.rank->listener, address, PEER_HELLO, &handshake,
                                &error)) {
        log_failure(peer, error.message);
        tell_front(migration, peer, false);
        return;
    }
    link = add_link(migration, handshake.socket, true);
    link->handshake = handshake;
    link->dialling = true;
    link->peer = peer;
    link->watched = true;
    st_secret_fill(&link->ticket, sizeof link->ticket);
}

static void go_on_dialling(st_migration *migration, peer_link *link) {
    st_error error;
    st_rank_handshake_status status = st_rank_handshake_advance(&link->handshake, &error);
    link->dialling = status == ST_RANK_HANDSHAKE_PENDING;
    if (status == ST_RANK_HANDSHAKE_OPEN)
        greet(migration, link);
    else if (status == ST_RANK_HANDSHAKE_FAILED)
        lose_link(migration, link, error.message);
}

void st_migration_begin_life(st_migration *migration, st_worker_key self) {
    for (peer_link *link = migration->links; link; link = link->next)
        drop_link(migration, link);
    migration->context.self = self;
}

void st_migration_forget(st_migration *migration, st_worker_key peer) {
    drop_link(migration, find_link(migration, st_peer_id_of(peer)));
}

/* A peer dials again only when it has lost the old link. If both dial at once, the lower one's
 * link is kept. */
static bool replace_link(st_migration *migration, peer_link *link, st_worker_key peer,
                         st_error *error) {
    peer_link *old = find_link(migration, st_peer_id_of(peer));
    if (old && old->state == LINK_GREETING && migration->context.self.index < peer.index)
        return st_fail(error, "w%u dialled while it was being dialled", peer.index);
    link->watched = old && old->watched;
    drop_link(migration, old);
    link->peer = peer;
    return true;
}

static bool hear_greeting(st_migration *migration, peer_link *link, st_error *error) {
    const st_peer_greeting *greeting = &link->message.greeting;
    bool dials = link->protocol.dials;
    if (link->message.type != (dials ? ST_PEER_WELCOME : ST_PEER_HELLO))
        return st_fail(error, "it spoke out of turn");
    if (greeting->from.incarnation == 0 ||
        st_peer_id_of(greeting->to) != st_peer_id_of(migration->context.self))
        return st_fail(error, "it meant to reach another worker");
    if (greeting->page_bytes != migration->shared.page_bytes)
        return st_fail(error,
                       "its blocks have another size; give all workers one model and config");
    if (!dials) {
        if (!replace_link(migration, link, greeting->from, error))
            return false;
        link->ticket = greeting->ticket;
        greet(migration, link);
    }
    link->protocol.peer = st_peer_id_of(link->peer);
    link->protocol.channel =
        st_kv_channel_open(migration->context.rank,
                           (st_kv_channel_options){link->ticket, dials, greeting->channel_address,
                                                   migration->wake_fd});
    link->state = LINK_OPENING;
    return true;
}

static bool hear_messages(st_migration *migration, peer_link *link, st_error *error) {
    for (;;) {
        st_read_status status = link->message_waits
                                    ? ST_READ_MESSAGE
                                    : st_peer_decode(link->reader, &link->message, error);
        if (status != ST_READ_MESSAGE)
            return status == ST_READ_MORE;
        link->quiet_since_s = st_clock_monotonic_s();
        if (link->state == LINK_GREETING) {
            if (!hear_greeting(migration, link, error))
                return false;
            continue;
        }
        st_hearing hearing = st_kv_protocol_hear(&link->protocol, &link->message);
        link->message_waits = hearing == ST_HEARD_TOO_SOON;
        if (hearing != ST_HEARD)
            return link->message_waits || st_fail(error, "it spoke out of turn");
    }
}

static bool is_expecting(const peer_link *link) {
    return link->state == LINK_GREETING || st_kv_protocol_is_expecting(&link->protocol);
}

void st_migration_listen(st_migration *migration) {
    for (peer_link *link = migration->links; link; link = link->next) {
        st_error error;
        if (link->state != LINK_DROPPED && !hear_messages(migration, link, &error))
            lose_link(migration, link, error.message);
        else if (is_expecting(link) &&
                 st_clock_monotonic_s() - link->quiet_since_s > ANSWER_TIMEOUT_S)
            lose_link(migration, link,
                      link->dialling ? "it cannot be reached at the address that it advertises"
                                     : "it has stopped answering");
    }
}

void st_migration_start(st_migration *migration, st_transfer *transfer) {
    peer_link *link = find_link(migration, transfer->peer);
    ST_ASSERT(link);
    if (!is_expecting(link))
        link->quiet_since_s = st_clock_monotonic_s();
    st_kv_protocol_grant(&link->protocol, transfer);
}

void st_migration_speak(st_migration *migration) {
    for (st_prefetch_hint hint;
         migration->links && st_handoff_next_hint(migration->context.scheduler->queues, &hint);)
        st_kv_protocol_hint(&find_link(migration, hint.peer)->protocol, hint);
    for (peer_link *link = migration->links; link; link = link->next)
        st_system_flush(link->socket, &link->protocol.unsent);
}

float st_migration_throughput(const st_migration *migration) {
    return (float)st_transfer_rate_pages_per_s(&migration->shared.received, st_clock_monotonic_s());
}

static void free_link(peer_link *link) {
    if (link->protocol.channel)
        st_kv_channel_free(link->protocol.channel);
    st_kv_protocol_give_up(&link->protocol, true);
    st_buf_free(&link->protocol.unsent);
    st_rank_handshake_free(&link->handshake);
    st_message_reader_free(link->reader);
    close(link->socket);
    free(link);
}

/* False once nothing is left of the link. */
static bool serve_channel(st_migration *migration, peer_link *link) {
    if (!link->protocol.channel)
        return link->state != LINK_DROPPED;
    st_kv_channel_status status = st_kv_channel_poll(link->protocol.channel);
    st_kv_protocol_advance(&link->protocol, status.ended);
    if (status.state == ST_KV_CHANNEL_CLOSED) {
        lose_link(migration, link, status.failure);
    } else if (status.state == ST_KV_CHANNEL_OPEN && link->state == LINK_OPENING) {
        link->state = LINK_UP;
        if (link->watched)
            tell_front(migration, link->peer, true);
    }
    return status.state != ST_KV_CHANNEL_CLOSED;
}

static void serve_channels(st_migration *migration) {
    eventfd_t ignored = 0;
    eventfd_read(migration->wake_fd, &ignored);
    for (peer_link **place = &migration->links, *link; (link = *place);) {
        if (serve_channel(migration, link)) {
            place = &link->next;
            continue;
        }
        *place = link->next;
        free_link(link);
    }
}

static void read_socket(st_migration *migration, peer_link *link) {
    char bytes[READ_BYTES];
    size_t length = 0;
    if (st_system_read(link->socket, bytes, sizeof bytes, &length))
        st_message_reader_feed(link->reader, bytes, length);
    else
        lose_link(migration, link, NULL);
}

static void accept_peers(st_migration *migration) {
    st_listener *listener = migration->context.rank->listener;
    eventfd_t ignored = 0;
    eventfd_read(st_listener_wake_fd(listener), &ignored);
    for (int socket; (socket = st_listener_take(listener, PEER_HELLO)) >= 0;)
        add_link(migration, socket, false);
}

static struct pollfd watch_link(const peer_link *link) {
    if (link->state == LINK_DROPPED)
        return (struct pollfd){.fd = -1};
    if (link->dialling)
        return st_rank_handshake_watch(&link->handshake);
    /* A message that waits points into the reader, which must then not be fed. */
    int events = (link->message_waits ? 0 : POLLIN) | (link->protocol.unsent.length ? POLLOUT : 0);
    return (struct pollfd){.fd = link->socket, .events = (short)events};
}

int st_migration_watch(const st_migration *migration, st_poll_list *watches) {
    int timeout_ms = -1, listener_fd = st_listener_wake_fd(migration->context.rank->listener);
    ST_PUSH(watches, (struct pollfd){.fd = listener_fd, .events = POLLIN});
    ST_PUSH(watches, (struct pollfd){.fd = migration->wake_fd, .events = POLLIN});
    for (const peer_link *link = migration->links; link; link = link->next) {
        ST_PUSH(watches, watch_link(link));
        if (is_expecting(link))
            timeout_ms = DEADLINE_CHECK_MS;
    }
    return timeout_ms;
}

void st_migration_serve(st_migration *migration, const struct pollfd *watches) {
    const struct pollfd *watch = &watches[WATCH_FIRST_LINK];
    for (peer_link *link = migration->links; link; link = link->next, watch++) {
        if (watch->revents && link->dialling)
            go_on_dialling(migration, link);
        else if (watch->revents & POLLIN)
            read_socket(migration, link);
        else if (watch->revents & ~POLLOUT)
            lose_link(migration, link, NULL);
    }
    if (watches[WATCH_WAKE].revents)
        serve_channels(migration);
    if (watches[WATCH_LISTENER].revents)
        accept_peers(migration);
}

void st_migration_free(st_migration *migration) {
    st_migration_begin_life(migration, (st_worker_key){0});
    while (migration->links) {
        peer_link *link = migration->links;
        migration->links = link->next;
        free_link(link);
    }
    close(migration->wake_fd);
    free(migration);
}
