/* One device with its slice of the model loaded: its weights, its KV pool, its ways to the worker's
 * other ranks and, on rank 0, the sampler. It runs batches and knows nothing of whose they are. */
#pragma once

#include "base/config/config.h"
#include "base/digest.h"
#include "engine/model/forward.h"
#include "engine/parallel/follower_socket.h"
#include "engine/parallel/followers.h"
#include "engine/parallel/listener.h"
#include "engine/step/drafters/drafter.h"

typedef struct {
    st_device *device;
    st_model model;
    const char *weights; /* their format, as the status names it */
    uint32_t number;
    st_slice slice;
    st_step_spec spec;  /* with the slice's heads and MLP, and the whole vocabulary */
    uint32_t tile_rows; /* its GEMMs are most efficient at multiples of this */
    bool on_cpu;        /* on a GPU, a row's rounding depends on what else its step holds */
    double step_timeout_s;
    double open_timeout_s; /* for its groups and its links */
    st_forward forward;
    st_step *step;
    st_sampler *sampler;
    st_kv_pool pool;
    st_sample_result *results[ST_STEPS_IN_FLIGHT];
    st_drafter_model drafter_model;
    uint64_t drafter_page_bytes; /* 0 without a drafter */
    st_drafter *drafter;         /* on rank 0 */

    st_followers *followers;             /* on rank 0 */
    st_follower_socket leader;           /* on the others */
    st_listener *listener;               /* borrowed */
    st_buf roster;                       /* encoded */
    int group_sockets[ST_MAX_RANKS + 1]; /* those of `forward.groups` */
    uint32_t group_socket_count;
} st_rank;

typedef struct {
    uint32_t worker, number; /* the first is its place in the config */
    bool restarted;          /* by the front, which has promised clients a max_context */
    bool has_unknown_peers;  /* workers may join that the config does not list */
    st_digest files_stamp;   /* that the model's folder must keep while it is read, or 0 */
    st_speculation speculation;
    const char *draft_folder; /* or NULL */
    st_digest draft_stamp;
    st_listener *listener; /* NULL for a lone rank that will have no link */
    int follower_sockets[ST_MAX_RANKS -
                         1]; /* rank 0's to each follower, or a follower's one to it */
} st_rank_place;

/* Loads the rank, waits for the worker's others and joins them, and records its steps. */
st_rank *st_rank_open(const st_config *config, const st_rank_place *place, const char *model_folder,
                      st_error *error);
void st_rank_close(st_rank *rank);

/* The bytes of one page in the whole model, and in its drafter. */
uint64_t st_rank_page_bytes(const st_rank *rank);

/* Queues this rank's part of a batch's forward pass, which every rank must do. It leaves the logits
 * in rank 0's `forward.logits`. */
void st_rank_forward(st_rank *rank, const st_batch_sequence *sequences, uint32_t count);
