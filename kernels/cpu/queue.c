/* Commands are appended to one buffer while the thread runs the other, and then the two change
 * places. Both keep their memory, so a steady load allocates nothing. */
#include "kernels/cpu/queue.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/cpu/pool.h"

/* Its arguments fill the next `cells` of the buffer. */
typedef struct {
    _Alignas(max_align_t) st_cpu_command_fn *run;
    size_t cells;
} command;

typedef ST_VECTOR(command) buffer;

struct st_cpu_queue {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t pushed, advanced;
    buffer pending;
    uint64_t marks_queued, marks_reached;
    bool started, closing;
};

/* Exchanges an empty buffer for the pending commands. False when there will be no more. */
static bool take_pending(st_cpu_queue *queue, buffer *running) {
    pthread_mutex_lock(&queue->lock);
    while (queue->pending.count == 0 && !queue->closing)
        pthread_cond_wait(&queue->pushed, &queue->lock);
    buffer taken = queue->pending;
    queue->pending = *running;
    pthread_mutex_unlock(&queue->lock);
    *running = taken;
    return taken.count > 0;
}

static void *serve(void *argument) {
    buffer running = {0};
    while (take_pending(argument, &running)) {
        for (size_t at = 0; at < running.count; at += 1 + running.items[at].cells)
            running.items[at].run(&running.items[at + 1]);
        running.count = 0;
    }
    free(running.items);
    return NULL;
}

st_cpu_queue *st_cpu_queue_create(st_error *error) {
    st_cpu_queue *queue = st_alloc(1, sizeof *queue);
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->pushed, NULL);
    pthread_cond_init(&queue->advanced, NULL);
    queue->started = st_cpu_thread_start(&queue->thread, "cpu-queue", serve, queue, error);
    if (queue->started)
        return queue;
    st_cpu_queue_free(queue);
    return NULL;
}

void st_cpu_queue_free(st_cpu_queue *queue) {
    if (!queue)
        return;
    pthread_mutex_lock(&queue->lock);
    queue->closing = true;
    st_cpu_queue_commit(queue);
    if (queue->started)
        pthread_join(queue->thread, NULL);
    pthread_cond_destroy(&queue->advanced);
    pthread_cond_destroy(&queue->pushed);
    pthread_mutex_destroy(&queue->lock);
    free(queue->pending.items);
    free(queue);
}

void *st_cpu_queue_begin(st_cpu_queue *queue, st_cpu_command_fn *run, size_t bytes) {
    pthread_mutex_lock(&queue->lock);
    buffer *pending = &queue->pending;
    size_t at = pending->count, cells = ST_CEIL_DIV(bytes, sizeof(command));
    pending->count += 1 + cells;
    pending->items = st_grow(pending->items, &pending->capacity, pending->count, sizeof(command));
    pending->items[at] = (command){run, cells};
    return &pending->items[at + 1];
}

void st_cpu_queue_commit(st_cpu_queue *queue) {
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->pushed);
}

void st_cpu_queue_push(st_cpu_queue *queue, st_cpu_command_fn *run, const void *arguments,
                       size_t bytes) {
    memcpy(st_cpu_queue_begin(queue, run, bytes), arguments, bytes);
    st_cpu_queue_commit(queue);
}

typedef struct {
    st_cpu_queue *queue;
} mark_command;

static void reach_mark(const void *arguments) {
    st_cpu_queue *queue = ((const mark_command *)arguments)->queue;
    pthread_mutex_lock(&queue->lock);
    queue->marks_reached++;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_broadcast(&queue->advanced);
}

uint64_t st_cpu_queue_mark(st_cpu_queue *queue) {
    mark_command *arguments = st_cpu_queue_begin(queue, reach_mark, sizeof *arguments);
    arguments->queue = queue;
    uint64_t mark = ++queue->marks_queued;
    st_cpu_queue_commit(queue);
    return mark;
}

void st_cpu_queue_wait(st_cpu_queue *queue, uint64_t mark) {
    pthread_mutex_lock(&queue->lock);
    while (queue->marks_reached < mark)
        pthread_cond_wait(&queue->advanced, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}

void st_cpu_queue_drain(st_cpu_queue *queue) {
    st_cpu_queue_wait(queue, st_cpu_queue_mark(queue));
}
