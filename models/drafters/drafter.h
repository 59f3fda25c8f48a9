/* What a drafter is: a network that guesses the tokens of another model, its *target*. A *draft
 * model* reads only tokens. A *head* has one layer, which reads each token together with the
 * target's hidden state at the position before it. */
#pragma once

#include "models/model.h"

enum { ST_MAX_TAPS = 8 };

/* A head keeps the hidden states of a page's last positions: enough for a step's own row, its
 * drafts and the row before. The state at the block's end has a place of its own. */
enum { ST_HEAD_MOST_DRAFTS = 7, ST_HEAD_RECENT_STATES = ST_HEAD_MOST_DRAFTS + 2 };
enum { ST_HEAD_PAGE_STATES = ST_HEAD_RECENT_STATES + 1 };

/* The target's residual streams that a head reads, by the layers that they enter, in order. The one
 * that leaves the last layer has the number of layers. */
typedef struct {
    uint32_t count, layers[ST_MAX_TAPS];
} st_taps;

typedef struct {
    st_speculation method;
    st_model model;       /* its vocabulary is that of its embedding */
    uint32_t logit_width; /* the tokens that it can guess */
    uint32_t tap_width;
    st_taps taps; /* none for a draft model */
    /* What differs among heads. */
    bool norms_taps, norms_each_tap; /* before they are merged */
    bool norms_residual;             /* the layer adds to the normed state */
    bool feeds_normed;               /* the next pass reads the state after the final norm */
} st_drafter_model;

/* What `speculation.method` means for these files. A front with no workers of its own leaves auto
 * to those that join. `draft_folder` is NULL if no draft model is in use. */
bool st_drafter_choose(st_speculation *method, const st_config *config, const st_model *target,
                       const char *target_folder, const char *draft_folder, st_error *error);

/* Reads the drafter of a method that has one, and names whatever does not fit the target. An MTP
 * head's `folder` is the target's. */
bool st_drafter_read(st_drafter_model *drafter, st_speculation method, const char *folder,
                     const st_model *target, const st_config *config, st_error *error);

/* What a drafter adds to each page. */
uint64_t st_drafter_page_bytes(const st_drafter_model *drafter, st_kv_dtype dtype,
                               uint32_t block_tokens);
/* From its config alone. A head's weights leave out the tables that it may share with its target.
 */
uint64_t st_drafter_weight_bytes(const st_drafter_model *drafter);
