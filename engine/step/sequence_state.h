/* A sequence state is a sequence together with all that the scheduler must not see: its
 * tokens, and how they are drawn and stopped. */
#pragma once

#include "engine/report.h"
#include "engine/step/constraint.h"
#include "engine/step/proposer.h"
#include "kernels/kernels.h"
#include "scheduler/worker/scheduler.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

/* How a worker hashes blocks. */
typedef struct {
    st_block_hasher *hasher;
    uint32_t block_tokens;
    bool reuses; /* otherwise a sequence's hashes are its own, and serve only to move and swap it */
} st_hashing;

typedef struct {
    st_worker_sequence seq; /* first, so that a sequence is its sequence state */
    char request_id[40];
    int32_t *tokens; /* it moves as it grows; drafts in flight follow the known ones */
    size_t token_capacity;
    const st_hashing *hashing;
    st_block_hash *chain; /* the root, and then the sequence's hashes */
    st_sampling sampling;
    st_logit_bias *biases;
    uint32_t bias_count;
    int32_t *stop_tokens;
    uint32_t stop_token_count;
    st_detokenizer *detokenizer; /* NULL without stop strings */
    st_constraint *constraint;   /* or NULL */
    st_proposer *proposer;       /* NULL until it first needs the sequence */
    st_proposer_state *proposals;
    st_pending_drafts pending_drafts; /* while the device makes them */
    bool repeatable; /* it runs alone, on a device whose rounding depends on its drafts */
    uint32_t events_reported;
    double last_event_epoch_s;
} st_sequence_state;

static inline st_sequence_state *st_sequence_state_of(st_worker_sequence *seq) {
    return (st_sequence_state *)seq;
}

static inline st_sequence_key st_sequence_key_of(const st_worker_sequence *seq) {
    return (st_sequence_key){seq->id, seq->attempt};
}

static inline st_peer_id st_peer_id_of(st_worker_key worker) {
    return (uint64_t)worker.index << 32 | worker.incarnation;
}

/* It borrows `hashing` and `masks`. */
st_sequence_state *st_sequence_state_create(const st_submit_message *submit,
                                            const st_tokenizer *tokenizer,
                                            const st_hashing *hashing, st_mask_builder *masks);
void st_sequence_state_free(st_sequence_state *state);

st_sampler_history st_sequence_state_history(const st_sequence_state *state);

/* Reports `event`, and any before it that the sequence state skipped. Each is reported once. */
void st_sequence_state_reach(st_sequence_state *state, st_event_type event, double epoch_s,
                             st_report *report);

/* Stores and reports the token drawn after the sequence's last. True if that ends the sequence. */
bool st_sequence_state_take_token(st_sequence_state *state, const st_sample_result *drawn,
                                  const st_tokenizer *tokenizer, st_report *report);

/* What the proposer keeps of the sequence. */
st_proposer_state *st_sequence_state_open_proposer(st_sequence_state *state, st_proposer *proposer);

/* Has the proposer read the token just taken, and renews the sequence's outlook. */
void st_sequence_state_look_ahead(st_sequence_state *state, st_proposer *proposer);

/* Frees what the proposer keeps. It reads the sequence afresh after its next token. */
void st_sequence_state_close_proposer(st_sequence_state *state);

/* Reports the score of the prompt's token at `position`. False if the sequence has failed. */
bool st_sequence_state_take_score(st_sequence_state *state, uint32_t position,
                                  const st_sample_result *scored, st_report *report);
