/* A prefill and a decode scheduler under seeded random events. Each pool is played by an array that
 * records which sequence and position every cell holds. Steps and transfers touch it as late as
 * they can, through the block ids that they were queued with, so a block that changes hands too
 * early shows as a wrong read. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "scheduler/batcher.h"
#include "scheduler/handoff.h"
#include "tests/scheduler/step_times.h"

enum { BLOCK = 4, MAX_BLOCKS = 16, MAX_SLOTS = 8, SEQUENCES = 30, PREFILL = 0, DECODE = 1 };
enum { PEER = 7 };

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))

typedef struct {
    st_run run;
    uint32_t id;
    bool present;
} stay;

typedef struct {
    uint32_t length, final_length;
    bool over;
} sequence;

typedef struct {
    uint32_t slot, blocks[MAX_BLOCKS];
} queued_entry;

typedef struct {
    st_ledger *ledger;
    st_cost_model *costs;
    st_batcher *batcher;
    st_batcher_options options;
    stay stays[SEQUENCES];
    uint32_t cells[MAX_BLOCKS * BLOCK], slot_owners[MAX_SLOTS];
    queued_entry queued[ST_PLANS_IN_FLIGHT][MAX_SLOTS];
    uint32_t planned, retired;
} worker;

typedef struct {
    uint32_t id, length, from[MAX_BLOCKS], to[MAX_BLOCKS];
    bool sent;
} transfer;

static struct {
    uint64_t seed, draws;
    worker workers[2];
    sequence sequences[SEQUENCES];
    transfer transfers[SEQUENCES];
    uint32_t submitted, granted, answered, ended;
} world;

static struct { uint64_t preemptions, arrivals, recomputes, cancels_in_transfer; } seen;

static void fail(const char *condition) {
    cr_assert_fail("seed %d: %s", (int)world.seed, condition);
}

static uint32_t below(uint32_t bound) {
    return (uint32_t)(st_random_bits(world.seed, world.draws++) % bound);
}

static uint32_t *cell(worker *w, const uint32_t *blocks, uint32_t position) {
    return &w->cells[blocks[position / BLOCK] * BLOCK + position % BLOCK];
}

static uint32_t content(uint32_t id, uint32_t position) {
    return (id + 1) << 16 | position;
}

static void place(worker *w, uint32_t id, st_run run) {
    w->stays[id] = (stay){run, id, true};
    st_ledger_add(w->ledger, &w->stays[id].run);
}

static void submit(void) {
    if (world.submitted == SEQUENCES)
        return;
    uint32_t id = world.submitted++, context = world.workers[0].ledger->blocks * BLOCK + 1;
    uint32_t prompt = 1 + below(below(3) ? context / 3 : context - 1);
    uint32_t final = prompt + 1 + below(context - prompt);
    world.sequences[id] = (sequence){prompt, final, false};
    st_run run = {.prompt_length = prompt, .length = prompt, .limit = final};
    if (below(4) == 0) {
        place(&world.workers[below(2)], id, run);
        return;
    }
    run.limit = prompt + 1;
    run.hand_to = PEER;
    place(&world.workers[PREFILL], id, run);
}

static void cancel(void) {
    uint32_t id = below(SEQUENCES);
    if (id >= world.submitted)
        return;
    world.sequences[id].over = true;
    for (worker *w = world.workers; w < world.workers + 2; w++) {
        seen.cancels_in_transfer +=
            w->stays[id].present && w->stays[id].run.state == ST_RUN_SENDING;
        if (w->stays[id].present)
            st_ledger_cancel(w->ledger, &w->stays[id].run);
    }
}

static void plan(worker *w) {
    const st_plan *step = st_batcher_plan(w->batcher);
    if (!step)
        return;
    queued_entry *queued = w->queued[w->planned++ % ST_PLANS_IN_FLIGHT];
    CHECK(step->work.rows <= w->options.max_rows && step->count <= w->options.max_sequences);
    for (uint32_t i = 0; i < step->count; i++) {
        const st_plan_entry *entry = &step->entries[i];
        const st_run *run = entry->run;
        CHECK(entry->rows > 0 && entry->cached + entry->rows <= run->block_count * BLOCK);
        CHECK(entry->rows > 1 || i == 0 || entry[-1].rows == 1);
        CHECK(entry->cached + entry->rows <= run->length || (entry->rows == 1 && run->drawing));
        CHECK(!entry->first_draw || entry->cached + entry->rows == run->length);
        queued[i].slot = run->slot;
        memcpy(queued[i].blocks, run->blocks, run->block_count * sizeof *run->blocks);
    }
}

static void emit(worker *w, stay *here, uint32_t position) {
    sequence *whole = &world.sequences[here->id];
    CHECK(!whole->over && position == whole->length);
    whole->length++;
    whole->over = whole->length == whole->final_length || below(60) == 0;
    st_batcher_accept(w->batcher, &here->run, whole->over);
    if (!whole->over && whole->length == here->run.limit)
        place(&world.workers[DECODE], here->id,
              (st_run){.prompt_length = here->run.prompt_length,
                       .length = whole->length,
                       .limit = whole->final_length,
                       .take_from = PEER});
}

static void retire(worker *w) {
    const st_plan *step = st_batcher_oldest(w->batcher);
    if (!step)
        return;
    const queued_entry *queued = w->queued[w->retired++ % ST_PLANS_IN_FLIGHT];
    for (uint32_t i = 0; i < step->count; i++) {
        const st_plan_entry *entry = &step->entries[i];
        stay *here = (stay *)entry->run;
        uint32_t end = entry->cached + entry->rows;
        CHECK(here->present);
        for (uint32_t position = entry->cached; position < end; position++)
            *cell(w, queued[i].blocks, position) = content(here->id, position);
        for (uint32_t position = 0; position < end; position++)
            CHECK(*cell(w, queued[i].blocks, position) == content(here->id, position));
        if (entry->first_draw)
            w->slot_owners[queued[i].slot] = here->id;
        CHECK(!entry->draws || w->slot_owners[queued[i].slot] == here->id);
        if (entry->draws && st_batcher_wants_token(entry->run))
            emit(w, here, end);
    }
    st_batcher_retire(w->batcher, true_step_s(step->work));
}

static void grant(void) {
    st_run *run = st_handoff_grant(world.workers[DECODE].ledger);
    if (!run)
        return;
    transfer *move = &world.transfers[world.granted++];
    *move = (transfer){.id = ((stay *)run)->id, .length = run->length};
    memcpy(move->to, run->blocks, run->block_count * sizeof *run->blocks);
}

static void answer(void) {
    if (world.answered == world.granted)
        return;
    transfer *move = &world.transfers[world.answered++];
    stay *source = &world.workers[PREFILL].stays[move->id];
    move->sent = source->present &&
                 st_handoff_send(world.workers[PREFILL].ledger, &source->run, PEER, move->length);
    if (move->sent)
        memcpy(move->from, source->run.blocks, source->run.block_count * sizeof *move->from);
}

/* One that fails leaves rubbish in the receiver's blocks. */
static void end_transfer(bool fails) {
    if (world.ended == world.answered)
        return;
    worker *from = &world.workers[PREFILL], *to = &world.workers[DECODE];
    const transfer *move = &world.transfers[world.ended++];
    st_run *receiver = &to->stays[move->id].run;
    uint32_t cells = st_handoff_blocks(to->ledger, receiver) * BLOCK;
    for (uint32_t position = 0; move->sent && position < cells; position++)
        *cell(to, move->to, position) = fails ? 0 : *cell(from, move->from, position);
    bool arrived = move->sent && !fails;
    if (move->sent)
        st_handoff_transfer_ended(from->ledger, &from->stays[move->id].run, arrived);
    st_handoff_transfer_ended(to->ledger, receiver, arrived);
    seen.arrivals += arrived;
    seen.recomputes += !arrived;
}

static void lose_link(void) {
    st_handoff_lose_receiver(world.workers[PREFILL].ledger, PEER);
    st_handoff_lose_sender(world.workers[DECODE].ledger, PEER);
    while (world.ended < world.granted) {
        answer();
        end_transfer(true);
    }
}

/* Every block and slot is free or has one holder. Returns how many runs are left. */
static uint32_t audit(worker *w) {
    for (st_run *run; (run = st_ledger_collect(w->ledger));)
        ((stay *)run)->present = false;
    uint32_t blocks = 0, slots = 0, present = 0;
    for (const stay *here = w->stays; here < w->stays + SEQUENCES; here++) {
        const st_run *run = &here->run;
        present += here->present;
        CHECK((here->present && run->state != ST_RUN_WAITING) || run->block_count == 0);
        for (uint32_t i = 0; i < run->block_count; i++) {
            CHECK(!(blocks >> run->blocks[i] & 1));
            blocks |= 1U << run->blocks[i];
        }
        CHECK(!run->has_slot || !(slots >> run->slot & 1));
        slots |= (uint32_t)run->has_slot << run->slot;
    }
    CHECK((uint32_t)__builtin_popcount(blocks) == st_block_pool_used(w->ledger->pool));
    CHECK(__builtin_popcount(slots) + w->ledger->free_slot_count == w->options.max_sequences);
    return present;
}

static void random_event(void) {
    uint32_t pick = below(1000);
    worker *w = &world.workers[below(2)];
    if (pick < 400)
        plan(w);
    else if (pick < 700)
        retire(w);
    else if (pick < 800)
        grant();
    else if (pick < 860)
        answer();
    else if (pick < 900)
        end_transfer(false);
    else if (pick < 992)
        submit();
    else if (pick < 999)
        cancel();
    else
        lose_link();
}

static void open_worker(worker *w, uint32_t blocks) {
    uint32_t slots = 1 + below(MAX_SLOTS);
    double objective_s = below(2) ? INFINITY : 1e-4 * below(100);
    w->options =
        (st_batcher_options){slots + below(24), slots, 1 + below(8), objective_s, objective_s};
    w->ledger = st_ledger_create(blocks, BLOCK, slots);
    w->costs = st_cost_model_create();
    w->batcher = st_batcher_create(w->ledger, w->costs, w->options);
}

static void simulate(uint64_t seed) {
    memset(&world, 0, sizeof world);
    world.seed = seed;
    uint32_t blocks = 1 + below(MAX_BLOCKS);
    open_worker(&world.workers[PREFILL], blocks);
    open_worker(&world.workers[DECODE], blocks);
    for (int events = 0; audit(&world.workers[PREFILL]) + audit(&world.workers[DECODE]) > 0 ||
                         world.submitted < SEQUENCES;
         events++) {
        CHECK(events < 100000);
        random_event();
    }
    for (int id = 0; id < SEQUENCES; id++)
        CHECK(world.sequences[id].over);
    for (worker *w = world.workers; w < world.workers + 2; w++) {
        seen.preemptions += w->ledger->preemptions;
        st_batcher_free(w->batcher);
        st_cost_model_free(w->costs);
        st_ledger_free(w->ledger);
    }
}

Test(accounting, every_sequence_ends_reading_only_its_own_blocks_and_none_stays_used) {
    for (uint64_t seed = 0; seed < 400; seed++)
        simulate(seed);
    cr_expect(seen.preemptions > 100 && seen.arrivals > 100);
    cr_expect(seen.recomputes > 100 && seen.cancels_in_transfer > 20);
}
