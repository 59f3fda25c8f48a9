/* A GPU's step times as the model's sizes alone suggest them, so that they are the same in every
 * run. */
#pragma once

#include "models/drafters/drafter.h"
#include "scheduler/worker/drafts.h"

/* `ranks` divide each of the model's layers. `drafter` may be NULL. */
st_nominal_costs st_nominal_costs_of(const st_model *model, uint32_t ranks,
                                     const st_drafter_model *drafter);
