/* Turns the batcher's plans into work on the rank, and their results into tokens.
 *
 * A thread waits for the device, so the main thread never does: it is free to take a prompt or to
 * answer a peer in the middle of the longest step. */
#pragma once

#include "engine/job.h"
#include "engine/rank.h"
#include "scheduler/batcher.h"

typedef struct st_stepper st_stepper;

/* It borrows all four. */
st_stepper *st_stepper_create(st_rank *rank, st_batcher *batcher, const st_tokenizer *tokenizer,
                              st_report *report);
/* Waits for the steps in flight and retires them, discarding their tokens. */
void st_stepper_free(st_stepper *stepper);

/* Queues steps until enough are in flight or there is no more to do. */
void st_stepper_queue(st_stepper *stepper);

/* Readable when a step has ended. */
int st_stepper_fd(const st_stepper *stepper);

/* Retires the steps that have ended into the report. False if the device has failed. */
bool st_stepper_retire(st_stepper *stepper, st_error *error);
