/* The CPU's stream: a thread that runs commands in order while the caller prepares the next step.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct st_cpu_queue st_cpu_queue;
typedef void st_cpu_command_fn(const void *arguments);

st_cpu_queue *st_cpu_queue_create(st_error *error);

/* Runs what is queued first. */
void st_cpu_queue_free(st_cpu_queue *queue);

/* Queues a command with a copy of its arguments. */
void st_cpu_queue_push(st_cpu_queue *queue, st_cpu_command_fn *run, const void *arguments,
                       size_t bytes);

/* The same in two halves, for arguments that are written in place. They move before they are read,
 * so they may not point into themselves. */
void *st_cpu_queue_begin(st_cpu_queue *queue, st_cpu_command_fn *run, size_t bytes);
void st_cpu_queue_commit(st_cpu_queue *queue);

/* Names the present end of the queue. Any thread may wait for a mark; 0 has always been reached. */
uint64_t st_cpu_queue_mark(st_cpu_queue *queue);
void st_cpu_queue_wait(st_cpu_queue *queue, uint64_t mark);

void st_cpu_queue_drain(st_cpu_queue *queue);
