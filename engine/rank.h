/* One device with the model loaded on it: its weights, its KV pool and its sampler. It runs batches
 * and knows nothing of whose they are. */
#pragma once

#include "base/config.h"
#include "engine/forward.h"
#include "wire/messages.h"

enum { ST_MAX_WARM_LINKS = 8 };

typedef struct {
    st_device *device;
    st_model model;
    st_step_spec spec;
    uint32_t tile_rows; /* its GEMMs are most efficient at multiples of this */
    st_forward forward;
    st_step *step;
    st_sampler *sampler;
    st_kv_cache cache;
    st_sample_result *results[ST_STEPS_IN_FLIGHT];
    /* Made before the pool was sized, for migration to take. */
    st_link *links[ST_MAX_WARM_LINKS];
    uint32_t link_count;
} st_rank;

/* Loads the rank of this worker, and records its steps. */
st_rank *st_rank_open(const st_config *config, st_worker_key worker, const char *model_folder,
                      st_error *error);
void st_rank_close(st_rank *rank);

/* Queues a batch's forward pass, which leaves its logits in `forward.logits`. */
void st_rank_forward(st_rank *rank, const st_batch_sequence *sequences, uint32_t count);
