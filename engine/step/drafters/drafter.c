/* A chain of drafts. Each pass draws a token as the target will: with its settings, its penalties
 * and the noise of that position. The token stays in the sampler's slot for the next pass, and the
 * host reads the whole chain at its end. */
#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "engine/step/drafters/network.h"

enum { WARM_UP_REPEATS = 3, WARM_UP_GROWTH = 4, WARM_UP_SEQUENCES = 16 };

static st_drafter *drafter_of(st_proposer *proposer) {
    return (st_drafter *)proposer;
}

static void add_sequence(st_drafter *drafter, const st_proposer_entry *entry,
                         st_batch_sequence sequence) {
    sequence.slot = entry->slot;
    sequence.blocks = entry->pages;
    drafter->batch[drafter->sequences++] = sequence;
    drafter->rows += sequence.rows;
    st_step_work_add(&drafter->work, sequence.cached, sequence.rows, sequence.outputs);
}

/* Any token will do for one that the drafter lacks, and for that of a sequence that has ended. */
void st_drafter_add_rows(st_drafter *drafter, const st_proposer_entry *entry, uint32_t first,
                         uint32_t end, uint32_t outputs) {
    int32_t *tokens = drafter->tokens + drafter->rows;
    for (uint32_t at = first; at < end; at++) {
        bool known = at < entry->length + entry->drafts &&
                     (uint32_t)entry->tokens[at] < drafter->described->model.vocabulary;
        tokens[at - first] = known ? entry->tokens[at] : 0;
    }
    add_sequence(drafter, entry,
                 (st_batch_sequence){
                     .cached = first, .rows = end - first, .outputs = outputs, .tokens = tokens});
}

st_step_shape st_drafter_load_batch(st_drafter *drafter) {
    uint32_t count = drafter->sequences;
    drafter->sequences = drafter->rows = 0;
    return drafter->device->kernels->step_load(drafter->step, drafter->batch, count);
}

void st_drafter_run_pass(st_drafter *drafter) {
    drafter->device->kernels->step_run(drafter->step, drafter->network->pass, drafter);
}

void st_drafter_record(st_drafter *drafter) {
    drafter->device->kernels->step_record(drafter->step, drafter->network->pass, drafter);
}

static st_sample_result *results_of(const st_drafter *drafter, size_t pass) {
    return drafter->results + pass * drafter->spec.max_outputs;
}

static void draw(st_drafter *drafter, const st_proposer_entry *entries, uint32_t count,
                 uint32_t pass) {
    const st_kernels *kernels = drafter->device->kernels;
    float *logits = drafter->forward.logits;
    if (drafter->places) {
        kernels->drafting->spread_logits(drafter->step, drafter->spread_logits,
                                         drafter->target->spec.vocabulary, logits, drafter->places,
                                         drafter->described->logit_width, count);
        logits = drafter->spread_logits;
    }
    for (uint32_t i = 0; i < count; i++) {
        drafter->requests[i] = (st_sample_request){.sampling = *entries[i].sampling,
                                                   .slot = entries[i].slot,
                                                   .position = entries[i].length + pass,
                                                   .mask = drafter->mask};
        drafter->requests[i].sampling.logprobs = -1;
    }
    kernels->sample(drafter->sampler, results_of(drafter, pass), logits, drafter->requests, count);
}

static void propose(st_proposer *proposer, const st_proposer_entry *entries, uint32_t count) {
    st_drafter *drafter = drafter_of(proposer);
    ST_ASSERT(count <= drafter->spec.max_outputs);
    for (uint32_t i = 0; i < count; i++)
        drafter->device->kernels->sampler_reset(drafter->sampler, entries[i].slot,
                                                &entries[i].history);
    drafter->work = (st_step_work){0};
    drafter->network->begin(drafter, entries, count);
    st_drafter_run_pass(drafter);
    draw(drafter, entries, count, 0);
    for (uint32_t pass = 1; pass < entries[0].drafts; pass++) {
        while (entries[count - 1].drafts <= pass)
            count--;
        for (uint32_t i = 0; i < count; i++)
            add_sequence(
                drafter, &entries[i],
                (st_batch_sequence){.cached = entries[i].cached + pass, .rows = 1, .outputs = 1});
        st_drafter_load_batch(drafter);
        st_drafter_run_pass(drafter);
        draw(drafter, entries, count, pass);
    }
    drafter->chain_work = drafter->work;
}

/* The passes are timed together, so the cost model is shown their mean. */
static void observe(st_drafter *drafter, uint32_t passes, double seconds) {
    ST_ASSERT(passes > 0);
    st_step_work all = drafter->chain_work;
    st_step_work mean = {.rows = (all.rows + passes / 2) / passes,
                         .outputs = (all.outputs + passes / 2) / passes,
                         .decode_tokens = all.decode_tokens / passes,
                         .prefill_pairs = all.prefill_pairs / passes};
    st_cost_model_observe(drafter->costs, mean, seconds / passes);
}

static void collect(st_proposer *proposer, const st_proposer_entry *entries, uint32_t count,
                    double seconds) {
    st_drafter *drafter = drafter_of(proposer);
    for (uint32_t i = 0; i < count; i++) {
        int32_t *drafts = entries[i].tokens + entries[i].length;
        for (uint32_t pass = 0; pass < entries[i].drafts; pass++)
            drafts[pass] = st_draft_token(results_of(drafter, pass)[i].token,
                                          drafter->target->spec.vocabulary);
        st_acceptance_note_drafts(&entries[i].state->acceptance, entries[i].length, drafts,
                                  entries[i].drafts);
    }
    observe(drafter, entries[0].drafts, seconds);
}

static st_pending_drafts pending(st_proposer *proposer, uint32_t index) {
    const st_drafter *drafter = drafter_of(proposer);
    return (st_pending_drafts){&drafter->results[index].token, drafter->spec.max_outputs *
                                                                   sizeof(st_sample_result) /
                                                                   sizeof(int32_t)};
}

static void follow(st_proposer *proposer, const st_proposer_entry *entries, uint32_t count) {
    drafter_of(proposer)->network->follow(drafter_of(proposer), entries, count);
}

static st_proposer_state *open_state(st_proposer *proposer, uint32_t most_tokens, bool repeatable) {
    (void)most_tokens;
    st_proposer_state state = {.acceptance =
                                   st_acceptance_start(&drafter_of(proposer)->typical, repeatable)};
    return st_copy(&state, 1, sizeof state);
}

static void close_state(st_proposer_state *state) {
    free(state);
}

static st_draft_outlook read_token(st_proposer_state *state, const int32_t *tokens, uint32_t length,
                                   uint32_t prompt_length) {
    (void)prompt_length;
    st_acceptance_note_token(&state->acceptance, length - 1, tokens[length - 1]);
    return state->acceptance.outlook;
}

st_proposer *st_drafter_proposer(st_drafter *drafter) {
    drafter->proposer =
        (st_proposer){open_state, close_state, read_token, propose, collect, pending, follow};
    return &drafter->proposer;
}

const st_cost_model *st_drafter_costs(const st_drafter *drafter) {
    return drafter->costs;
}

uint32_t st_drafter_most_drafts(const st_drafter *drafter) {
    return drafter->head ? ST_HEAD_MOST_DRAFTS : ST_MOST_DRAFTS;
}

/* One draft after the first token of each of `count` sequences, which have a page each. */
static bool time_pass(st_drafter *drafter, uint32_t count, st_error *error) {
    static const st_sampling GREEDY = {.top_p = 1, .repetition_penalty = 1};
    st_proposer_entry entries[WARM_UP_SEQUENCES];
    st_proposer_state state = {0};
    uint32_t pages[WARM_UP_SEQUENCES];
    int32_t tokens[2] = {0};
    for (uint32_t i = 0; i < count; i++) {
        pages[i] = i;
        entries[i] =
            (st_proposer_entry){&state,      tokens,    .length = 1,        .rows = 2,
                                .drafts = 1, .slot = i, .pages = &pages[i], .sampling = &GREEDY};
    }
    double least_s = INFINITY;
    for (int i = 0; i < WARM_UP_REPEATS; i++) {
        double began_s = st_clock_monotonic_s();
        propose(&drafter->proposer, entries, count);
        if (!drafter->device->kernels->finish(drafter->device, error))
            return false;
        least_s = fmin(least_s, st_clock_monotonic_s() - began_s);
    }
    observe(drafter, 1, least_s);
    return true;
}

bool st_drafter_warm_up(st_drafter *drafter, st_error *error) {
    uint32_t most = ST_MIN(drafter->spec.max_outputs, drafter->target->pool->pages);
    for (uint32_t count = 1; count <= ST_MIN(most, WARM_UP_SEQUENCES); count *= WARM_UP_GROWTH)
        if (!time_pass(drafter, count, error))
            return false;
    return true;
}
