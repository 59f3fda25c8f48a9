/* The executor's side of speculation: it shows each plan to the proposer, and waits for drafts that
 * the device makes without holding up the main thread. */
#pragma once

#include "engine/step/sequence_state.h"
#include "engine/step/waiter.h"

typedef struct st_drafting st_drafting;

/* It borrows the proposer and the device, and writes to the eventfd when drafts become ready. */
st_drafting *st_drafting_create(st_proposer *proposer, st_device *device, uint32_t max_sequences,
                                int wake_fd);
/* It waits for the drafts that are being made. */
void st_drafting_free(st_drafting *drafting);

/* Has the plan's drafts made, if it has any. Only with an `idle` device is their time measured. */
void st_drafting_begin(st_drafting *drafting, const st_plan *plan, bool idle);
/* True once those drafts follow their sequences' tokens; until then they are `pending_drafts`. If
 * the device made them, the first such call sets when that ended. */
bool st_drafting_finish(st_drafting *drafting, st_instant *ended);

/* Whether the proposer must follow each step, for which it needs the tokens of the one before. */
bool st_drafting_follows(const st_drafting *drafting);
/* Call it once for each step, after its forward pass has been queued and before the next is. */
void st_drafting_follow(st_drafting *drafting, const st_plan *plan);
