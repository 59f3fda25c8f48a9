#include "engine/step/drafting.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

struct st_drafting {
    st_proposer *proposer;
    st_step_waiter *waiter; /* NULL if the proposer runs on the host */
    st_plan_entry *planned; /* those of `proposed` */
    st_proposer_entry *proposed, *followed;
    uint32_t awaited; /* how many of `proposed` the device is drafting for */
    double began_s;   /* 0 if the device had other work first */
};

st_drafting *st_drafting_create(st_proposer *proposer, st_device *device, uint32_t max_sequences,
                                int wake_fd) {
    ST_ASSERT(!proposer->collect == !proposer->pending);
    st_drafting *drafting = st_alloc(1, sizeof *drafting);
    *drafting =
        (st_drafting){.proposer = proposer,
                      .waiter = proposer->collect ? st_step_waiter_create(device, wake_fd) : NULL,
                      .planned = st_alloc(max_sequences, sizeof(st_plan_entry)),
                      .proposed = st_alloc(max_sequences, sizeof(st_proposer_entry)),
                      .followed = st_alloc(max_sequences, sizeof(st_proposer_entry))};
    return drafting;
}

void st_drafting_free(st_drafting *drafting) {
    if (drafting->waiter)
        st_step_waiter_free(drafting->waiter);
    free(drafting->planned);
    free(drafting->proposed);
    free(drafting->followed);
    free(drafting);
}

static st_proposer_entry entry_for(st_proposer *proposer, const st_plan_entry *entry) {
    st_sequence_state *state = st_sequence_state_of(entry->seq);
    return (st_proposer_entry){.state = st_sequence_state_open_proposer(state, proposer),
                               .tokens = state->tokens,
                               .length = state->seq.length,
                               .cached = entry->cached,
                               .rows = entry->rows,
                               .drafts = entry->drafts,
                               .slot = state->seq.slot,
                               .pages = state->seq.tables,
                               .sampling = &state->sampling,
                               .history = st_sequence_state_history(state)};
}

static int by_falling_drafts(const void *left, const void *right) {
    const st_plan_entry *a = left, *b = right;
    return a->drafts != b->drafts ? (int)b->drafts - (int)a->drafts
                                  : (int)a->seq->slot - (int)b->seq->slot;
}

/* A sequence with drafts has no other step in flight, so its tokens stay where they are. */
void st_drafting_begin(st_drafting *drafting, const st_plan *plan, bool idle) {
    st_proposer *proposer = drafting->proposer;
    uint32_t count = 0;
    for (const st_plan_entry *entry = plan->entries; entry < plan->entries + plan->count; entry++)
        if (entry->drafts > 0)
            drafting->planned[count++] = *entry;
    if (count == 0)
        return;
    qsort(drafting->planned, count, sizeof *drafting->planned, by_falling_drafts);
    for (uint32_t i = 0; i < count; i++) {
        const st_plan_entry *entry = &drafting->planned[i];
        st_sequence_state *state = st_sequence_state_of(entry->seq);
        state->tokens = st_grow(state->tokens, &state->token_capacity,
                                (size_t)state->seq.length + entry->drafts, sizeof(int32_t));
        memset(state->tokens + state->seq.length, 0, entry->drafts * sizeof(int32_t));
        drafting->proposed[i] = entry_for(proposer, entry);
        if (proposer->pending)
            state->pending_drafts = proposer->pending(proposer, i);
    }
    drafting->began_s = idle ? st_clock_monotonic_s() : 0;
    proposer->propose(proposer, drafting->proposed, count);
    if (drafting->waiter) {
        drafting->awaited = count;
        st_step_waiter_mark(drafting->waiter);
    }
}

/* A device that has failed keeps its failure, and the step itself reports it. */
bool st_drafting_finish(st_drafting *drafting, st_instant *ended) {
    st_step_end end;
    if (drafting->awaited == 0)
        return true;
    if (!st_step_waiter_take(drafting->waiter, &end))
        return false;
    double seconds = drafting->began_s > 0 ? end.ended.monotonic_s - drafting->began_s : 0;
    drafting->proposer->collect(drafting->proposer, drafting->proposed, drafting->awaited, seconds);
    for (uint32_t i = 0; i < drafting->awaited; i++)
        st_sequence_state_of(drafting->planned[i].seq)->pending_drafts = (st_pending_drafts){0};
    drafting->awaited = 0;
    *ended = end.ended;
    return true;
}

bool st_drafting_follows(const st_drafting *drafting) {
    return drafting->proposer->follow != NULL;
}

void st_drafting_follow(st_drafting *drafting, const st_plan *plan) {
    for (uint32_t i = 0; i < plan->count; i++)
        drafting->followed[i] = entry_for(drafting->proposer, &plan->entries[i]);
    drafting->proposer->follow(drafting->proposer, drafting->followed, plan->count);
}
