/* A proposer guesses a sequence's next tokens, which the scheduler calls drafts. It only affects
 * speed: a step draws its tokens as usual, and keeps a draft's row if the draft equals the draw.
 *
 *   for each step: [propose], the forward pass, [collect], [follow]
 *   for each token that is drawn: read */
#pragma once

#include "kernels/kernels.h"
#include "scheduler/worker/worker_sequence.h"

typedef struct st_proposer st_proposer;
typedef struct st_proposer_state st_proposer_state; /* for one sequence */

/* One sequence's part in a step. */
typedef struct {
    st_proposer_state *state;
    int32_t *tokens; /* `length` of them, and then the drafts */
    uint32_t length;
    uint32_t cached, rows, drafts; /* the drafts are the last of the rows */
    uint32_t slot;
    const uint32_t *pages; /* the first lane's table */
    const st_sampling *sampling;
    st_sampler_history history;
} st_proposer_entry;

struct st_proposer {
    /* The sequence will have no more than `most_tokens`. If it is `repeatable`, its drafts may not
     * depend on the sequences before it. */
    st_proposer_state *(*open)(st_proposer *proposer, uint32_t most_tokens, bool repeatable);
    void (*close)(st_proposer_state *state);
    /* Reads the tokens that it has not seen, and says how well it could guess those that follow.
     * The first `prompt_length` were not generated. */
    st_draft_outlook (*read)(st_proposer_state *state, const int32_t *tokens, uint32_t length,
                             uint32_t prompt_length);
    /* Writes the drafts of these entries, which come by falling count of drafts. */
    void (*propose)(st_proposer *proposer, const st_proposer_entry *entries, uint32_t count);

    /* The rest are NULL unless it runs on the device. There `propose` only queues the work, and
     * `collect` writes the same entries' drafts once that has ended, after `seconds` if known. */
    void (*collect)(st_proposer *proposer, const st_proposer_entry *entries, uint32_t count,
                    double seconds);
    /* Where the device will put the drafts of the entry that had this index. */
    st_pending_drafts (*pending)(st_proposer *proposer, uint32_t index);
    /* Queues what it must keep of a step whose forward pass has just been queued. It is given every
     * entry, in order. Only a sequence that has ended may have a row whose token is not known. */
    void (*follow)(st_proposer *proposer, const st_proposer_entry *entries, uint32_t count);
};

/* Finds where the sequence's last tokens occurred before, and guesses what followed them there. */
st_proposer *st_ngram_proposer(void);
