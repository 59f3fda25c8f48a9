#include "scheduler/sequence.h"

#include "base/error.h"

/* Most outputs end long before a generous limit, so only this much of one counts as load. */
enum { USUAL_OUTPUT_TOKENS = 256 };

static bool is_placed(const st_sequence *sequence) {
    return sequence->phase == ST_SEQUENCE_PREFILLING || sequence->phase == ST_SEQUENCE_RUNNING;
}

/* Load follows from the state alone: each transition takes it back first, and adds it after. */
static void count_load(const st_sequence *sequence, st_router *router, int64_t sign) {
    if (!is_placed(sequence))
        return;
    int64_t held = sequence->prompt_count + ST_MIN(sequence->max_tokens, USUAL_OUTPUT_TOKENS);
    bool handing = sequence->phase == ST_SEQUENCE_PREFILLING;
    st_router_add_load(router, sequence->worker,
                       (st_worker_load){.prefill_tokens = sign * sequence->unread});
    st_router_add_load(router, handing ? sequence->peer : sequence->worker,
                       (st_worker_load){.decode_tokens = sign * held});
}

static void order_submit(const st_sequence *sequence, st_sequence_context *context) {
    bool handing = sequence->phase == ST_SEQUENCE_PREFILLING;
    ST_PUSH(&context->orders, (st_order){.type = ST_ORDER_SUBMIT,
                                         .worker = sequence->worker,
                                         .id = sequence->id,
                                         .attempt = sequence->attempt,
                                         .hand_to = handing ? sequence->peer : ST_NO_WORKER,
                                         .take_from = handing ? ST_NO_WORKER : sequence->peer});
}

static void order_cancel(const st_sequence *sequence, uint32_t worker,
                         st_sequence_context *context) {
    ST_PUSH(&context->orders, (st_order){.type = ST_ORDER_CANCEL,
                                         .worker = worker,
                                         .id = sequence->id,
                                         .attempt = sequence->attempt,
                                         .hand_to = ST_NO_WORKER,
                                         .take_from = ST_NO_WORKER});
}

/* Tells the prefill worker to let go of blocks that nobody will come for. */
static void release_source(st_sequence *sequence, st_sequence_context *context) {
    if (sequence->phase != ST_SEQUENCE_RUNNING || sequence->peer == ST_NO_WORKER)
        return;
    order_cancel(sequence, sequence->peer, context);
    sequence->peer = ST_NO_WORKER;
}

static void leave_workers(st_sequence *sequence, st_sequence_phase phase) {
    sequence->phase = phase;
    sequence->worker = sequence->peer = ST_NO_WORKER;
    sequence->unread = 0;
}

/* Ends the attempt on every worker that may hold it, but for one that is `lost`. */
static void withdraw(st_sequence *sequence, uint32_t lost, st_sequence_phase phase,
                     st_sequence_context *context) {
    count_load(sequence, context->router, -1);
    if (is_placed(sequence) && sequence->worker != lost)
        order_cancel(sequence, sequence->worker, context);
    release_source(sequence, context);
    leave_workers(sequence, phase);
}

st_sequence st_sequence_start(uint64_t id, uint32_t prompt_count, uint32_t max_tokens) {
    ST_ASSERT(prompt_count > 0 && max_tokens > 0);
    st_sequence sequence = {.id = id, .prompt_count = prompt_count, .max_tokens = max_tokens};
    leave_workers(&sequence, ST_SEQUENCE_UNPLACED);
    return sequence;
}

void st_sequence_place(st_sequence *sequence, st_sequence_context *context) {
    ST_ASSERT(sequence->phase == ST_SEQUENCE_UNPLACED);
    st_route route = st_router_pick(context->router);
    bool handing = route.decode != route.prefill && sequence->max_tokens - sequence->generated > 1;
    sequence->attempt++;
    sequence->phase = handing ? ST_SEQUENCE_PREFILLING : ST_SEQUENCE_RUNNING;
    sequence->worker = route.prefill;
    sequence->peer = handing ? route.decode : ST_NO_WORKER;
    sequence->unread = sequence->prompt_count + sequence->generated;
    count_load(sequence, context->router, 1);
    order_submit(sequence, context);
}

bool st_sequence_heeds(const st_sequence *sequence, uint32_t worker, uint32_t attempt) {
    return is_placed(sequence) && sequence->worker == worker && sequence->attempt == attempt;
}

void st_sequence_migrated(st_sequence *sequence) {
    if (sequence->phase == ST_SEQUENCE_RUNNING)
        sequence->peer = ST_NO_WORKER;
}

static void hand_over(st_sequence *sequence, st_sequence_context *context) {
    uint32_t source = sequence->worker;
    sequence->phase = ST_SEQUENCE_RUNNING;
    sequence->worker = sequence->peer;
    sequence->peer = source;
    if (!st_router_is_linked(context->router, source, sequence->worker)) {
        release_source(sequence, context);
        sequence->unread = sequence->prompt_count + sequence->generated;
    }
    order_submit(sequence, context);
}

void st_sequence_advance(st_sequence *sequence, bool stops, st_sequence_context *context) {
    ST_ASSERT(is_placed(sequence));
    count_load(sequence, context->router, -1);
    release_source(sequence, context); /* still there only if the blocks were recomputed */
    sequence->unread = 0;
    if (++sequence->generated == sequence->max_tokens || stops)
        leave_workers(sequence, ST_SEQUENCE_ENDED);
    else if (sequence->phase == ST_SEQUENCE_PREFILLING)
        hand_over(sequence, context);
    count_load(sequence, context->router, 1);
}

void st_sequence_lose_worker(st_sequence *sequence, uint32_t worker, st_sequence_context *context) {
    if (sequence->phase == ST_SEQUENCE_RUNNING && sequence->peer == worker)
        sequence->peer = ST_NO_WORKER; /* its worker recomputes whatever did not arrive */
    else if (sequence->worker == worker || sequence->peer == worker)
        withdraw(sequence, worker, ST_SEQUENCE_UNPLACED, context);
}

void st_sequence_cancel(st_sequence *sequence, st_sequence_context *context) {
    withdraw(sequence, ST_NO_WORKER, ST_SEQUENCE_ENDED, context);
}
