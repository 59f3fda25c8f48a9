#include "engine/link_thread.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "engine/system.h"

static const double TIMEOUT_S = 30;

struct st_link_thread {
    st_link_thread_options options; /* the thread's own until the link is closed, but the socket */
    pthread_t thread;
    st_error failure;

    pthread_mutex_t lock; /* for what follows */
    pthread_cond_t changed;
    st_link_status status;
    bool aborted;
    /* Those before `taken` were popped, and those before `ended` have ended. */
    ST_VECTOR(st_transfer) transfers;
    size_t taken, ended;
};

static bool write_message(const st_link_thread_options *options, st_peer_message message,
                          st_error *error) {
    st_peer_frame frame = st_peer_encode(message);
    return st_link_pass_bytes((st_link_end){options->socket, true, TIMEOUT_S}, &frame, sizeof frame,
                              error);
}

static bool read_message(const st_link_thread_options *options, st_peer_message *message,
                         st_error *error) {
    st_peer_frame frame;
    return st_link_pass_bytes((st_link_end){options->socket, false, TIMEOUT_S}, &frame,
                              sizeof frame, error) &&
           st_peer_decode(message, frame, error);
}

static bool say_hello(const st_link_thread_options *options, st_error *error) {
    st_peer_message message = {
        .type = ST_PEER_HELLO,
        .hello = {options->self, options->peer, st_kv_block_bytes(options->cache)}};
    return write_message(options, message, error);
}

static bool hear_hello(st_link_thread_options *options, st_error *error) {
    st_peer_message message;
    if (!read_message(options, &message, error))
        return false;
    if (message.type != ST_PEER_HELLO || message.hello.sender.incarnation == 0 ||
        message.hello.receiver.index != options->self.index ||
        message.hello.receiver.incarnation != options->self.incarnation)
        return st_fail(error, "it meant to reach another worker");
    options->peer = message.hello.sender;
    return message.hello.block_bytes == st_kv_block_bytes(options->cache) ||
           st_fail(error, "its blocks have another size; give all workers one model and config");
}

static bool hear_ready(const st_link_thread_options *options, st_error *error) {
    st_peer_message message;
    return read_message(options, &message, error) &&
           (message.type == ST_PEER_READY || st_fail(error, "it spoke out of turn"));
}

static bool open_link(st_link_thread_options *options, st_error *error) {
    const st_link_calls *calls = options->device->kernels->link;
    if (!(options->sending ? say_hello(options, error) : hear_hello(options, error)))
        return false;
    if (!options->link)
        options->link = calls->create(options->device, error);
    st_link_end end = {options->socket, options->sending, TIMEOUT_S};
    return options->link && calls->open(options->link, end, error) &&
           (!options->sending || hear_ready(options, error));
}

/* Passes the answer to a grant, and then the blocks unless it is a refusal. */
static bool do_transfer(const st_link_thread_options *options, st_transfer *transfer,
                        st_error *error) {
    st_peer_message answer = {.type = transfer->run ? ST_PEER_SEND : ST_PEER_REFUSE,
                              .blocks = {transfer->key, transfer->length}};
    if (!(options->sending ? write_message(options, answer, error)
                           : read_message(options, &answer, error)))
        return false;
    if ((answer.type != ST_PEER_SEND && answer.type != ST_PEER_REFUSE) ||
        answer.blocks.key.id != transfer->key.id ||
        answer.blocks.key.attempt != transfer->key.attempt ||
        answer.blocks.length != transfer->length)
        return st_fail(error, "it answered a grant out of turn");
    if (answer.type == ST_PEER_REFUSE)
        return true;
    transfer->arrived =
        options->device->kernels->link->transfer(options->link, options->sending, options->cache,
                                                 transfer->blocks, transfer->block_count, error);
    return transfer->arrived;
}

/* False once the link is aborted. */
static bool wait_for_transfer(st_link_thread *thread, st_transfer *transfer) {
    pthread_mutex_lock(&thread->lock);
    while (thread->ended == thread->transfers.count && !thread->aborted)
        pthread_cond_wait(&thread->changed, &thread->lock);
    bool aborted = thread->aborted;
    if (!aborted)
        *transfer = thread->transfers.items[thread->ended];
    pthread_mutex_unlock(&thread->lock);
    return !aborted;
}

static void publish_state(st_link_thread *thread, st_link_state state) {
    pthread_mutex_lock(&thread->lock);
    bool failed = state == ST_LINK_CLOSED && !thread->aborted;
    thread->status =
        (st_link_status){state, thread->options.peer, failed ? &thread->failure : NULL};
    pthread_mutex_unlock(&thread->lock);
    eventfd_write(thread->options.wake_fd, 1);
}

static void serve_transfers(st_link_thread *thread) {
    st_transfer transfer;
    while (wait_for_transfer(thread, &transfer) &&
           do_transfer(&thread->options, &transfer, &thread->failure)) {
        transfer.ended_epoch_s = st_clock_epoch_s();
        pthread_mutex_lock(&thread->lock);
        thread->transfers.items[thread->ended++] = transfer;
        pthread_mutex_unlock(&thread->lock);
        eventfd_write(thread->options.wake_fd, 1);
    }
}

static void *run(void *context) {
    st_link_thread *thread = context;
    st_link_thread_options *options = &thread->options;
    if (open_link(options, &thread->failure)) {
        publish_state(thread, ST_LINK_OPEN);
        serve_transfers(thread);
    }
    if (options->link)
        options->device->kernels->link->close(options->link);
    publish_state(thread, ST_LINK_CLOSED);
    return NULL;
}

st_link_thread *st_link_thread_start(st_link_thread_options options) {
    st_link_thread *thread = st_alloc(1, sizeof *thread);
    thread->options = options;
    thread->status.peer = options.peer;
    pthread_mutex_init(&thread->lock, NULL);
    pthread_cond_init(&thread->changed, NULL);
    thread->thread = st_system_start_thread("link", run, thread);
    return thread;
}

void st_link_thread_push(st_link_thread *thread, st_transfer transfer) {
    pthread_mutex_lock(&thread->lock);
    if (thread->taken > thread->transfers.count / 2) {
        thread->transfers.count -= thread->taken;
        thread->ended -= thread->taken;
        memmove(thread->transfers.items, thread->transfers.items + thread->taken,
                thread->transfers.count * sizeof transfer);
        thread->taken = 0;
    }
    ST_PUSH(&thread->transfers, transfer);
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->changed);
}

bool st_link_thread_pop(st_link_thread *thread, st_transfer *transfer) {
    pthread_mutex_lock(&thread->lock);
    if (thread->status.state == ST_LINK_CLOSED)
        thread->ended = thread->transfers.count;
    bool ended = thread->taken < thread->ended;
    if (ended)
        *transfer = thread->transfers.items[thread->taken++];
    pthread_mutex_unlock(&thread->lock);
    return ended;
}

st_link_status st_link_thread_status(st_link_thread *thread) {
    pthread_mutex_lock(&thread->lock);
    st_link_status status = thread->status;
    pthread_mutex_unlock(&thread->lock);
    return status;
}

void st_link_thread_abort(st_link_thread *thread) {
    pthread_mutex_lock(&thread->lock);
    thread->aborted = true;
    pthread_mutex_unlock(&thread->lock);
    pthread_cond_signal(&thread->changed);
    shutdown(thread->options.socket, SHUT_RDWR);
}

void st_link_thread_join(st_link_thread *thread) {
    pthread_join(thread->thread, NULL);
}

st_link *st_link_thread_free(st_link_thread *thread) {
    st_link *link = thread->options.link;
    close(thread->options.socket);
    pthread_cond_destroy(&thread->changed);
    pthread_mutex_destroy(&thread->lock);
    free(thread->transfers.items);
    free(thread);
    return link;
}
