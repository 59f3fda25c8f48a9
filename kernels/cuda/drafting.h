/* The calls of kernels/drafting.h. */
#pragma once

#include "kernels/cuda/runtime/step.h"

namespace st {

extern const st_drafting_calls DRAFTING;

/* Queues the writing of the sequences' pending drafts into the batch that has just been loaded. */
void place_drafts(st_step *step, const st_batch_sequence *sequences, uint32_t count);

} // namespace st
