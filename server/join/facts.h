/* What the front and all its workers must agree on for their tokens and blocks to mean the same:
 * the model, and the layout of the cache. A fact that one side does not know is not compared. */
#pragma once

#include "base/config.h"
#include "base/memory.h"
#include "models/model.h"
#include "wire/join.h"

/* It owns their text. */
typedef ST_VECTOR(st_fact) st_facts;

/* Reads a little of each of the model's files, so it blocks. It leaves out the weights if they are
 * not in the folder, and the kind of device if the config has no worker. */
st_facts st_facts_gather(const st_config *config, const st_model *model, const char *folder);
st_facts st_facts_copy(const st_fact *facts, uint32_t count);
void st_facts_free(st_facts *facts);

/* Names the first difference between a joining worker's facts and those of `holder`. */
bool st_facts_agree(const st_facts *joining, const st_facts *held, const char *holder,
                    st_error *error);
