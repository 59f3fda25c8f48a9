/* Turns the batcher's plans into work on every rank, and their results into tokens. This rank is
 * the last stage, so a step that has ended here has written its keys and values on all of them. */
#pragma once

#include "engine/model/rank.h"
#include "engine/step/sequence_state.h"

typedef struct st_executor st_executor;

/* It borrows all but the error. `proposer` is NULL for no speculation. Returns NULL if its host
 * memory cannot be had. */
st_executor *st_executor_create(st_rank *rank, st_scheduler *scheduler,
                                const st_tokenizer *tokenizer, st_proposer *proposer,
                                st_report *report, st_error *error);
/* Waits for the steps in flight, and leaves them unretired. */
void st_executor_stop(st_executor *executor);
/* After that, and after every sequence state has been freed. */
void st_executor_free(st_executor *executor);

st_mask_builder *st_executor_masks(const st_executor *executor);

/* Queues steps until enough are in flight or there is no more to do. */
void st_executor_queue(st_executor *executor);

/* How soon it must be asked to queue again, even if nothing happens; or INFINITY. */
double st_executor_timeout_s(const st_executor *executor);

/* Whether a GPU will idle from the end of its present work until the host has queued more. */
bool st_executor_is_urgent(const st_executor *executor);

/* Readable when a step has ended or a mask is ready. */
int st_executor_fd(const st_executor *executor);

/* Retires the oldest step into the report, if it has ended. False if the device has failed. */
bool st_executor_retire(st_executor *executor, st_error *error);
