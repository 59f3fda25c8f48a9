#include "scheduler/ledger.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

static void list_remove(st_run_list *list, st_run *run) {
    *(run->previous ? &run->previous->next : &list->first) = run->next;
    *(run->next ? &run->next->previous : &list->last) = run->previous;
    list->count--;
}

/* With no `next`, at the end. */
static void list_insert(st_run_list *list, st_run *run, st_run *next) {
    run->next = next;
    run->previous = next ? next->previous : list->last;
    *(run->previous ? &run->previous->next : &list->first) = run;
    *(next ? &next->previous : &list->last) = run;
    list->count++;
}

st_ledger *st_ledger_create(uint32_t blocks, uint32_t block_tokens, uint32_t slots) {
    st_ledger *ledger = st_alloc(1, sizeof *ledger);
    ledger->pool = st_block_pool_create(blocks);
    ledger->blocks = blocks;
    ledger->block_tokens = block_tokens;
    ledger->free_slots = st_alloc(slots, sizeof *ledger->free_slots);
    while (slots > 0)
        ledger->free_slots[ledger->free_slot_count++] = --slots;
    return ledger;
}

void st_ledger_free(st_ledger *ledger) {
    for (int state = 0; state < ST_RUN_STATES; state++)
        ST_ASSERT(ledger->runs[state].count == 0);
    ST_ASSERT(st_block_pool_used(ledger->pool) == 0 && ledger->growing == 0);
    st_block_pool_free(ledger->pool);
    free(ledger->free_slots);
    free(ledger);
}

uint32_t st_ledger_blocks_for(const st_ledger *ledger, uint32_t tokens) {
    return (uint32_t)ST_CEIL_DIV((uint64_t)tokens, ledger->block_tokens);
}

/* The last token is drawn but never read, so it takes no room. */
static uint32_t final_blocks(const st_ledger *ledger, uint32_t limit) {
    return st_ledger_blocks_for(ledger, limit - 1);
}

static void set_block_count(st_ledger *ledger, st_run *run, uint32_t count) {
    uint32_t final = final_blocks(ledger, run->limit);
    ledger->growing -= run->block_count > 0 && run->block_count < final;
    ledger->growing += count > 0 && count < final;
    run->block_count = count;
}

bool st_ledger_can_ever_fit(const st_ledger *ledger, uint32_t limit) {
    return final_blocks(ledger, limit) <= ledger->blocks;
}

void st_ledger_add(st_ledger *ledger, st_run *run) {
    ST_ASSERT(run->length > 0 && run->length < run->limit);
    ST_ASSERT(st_ledger_can_ever_fit(ledger, run->limit));
    run->state = ST_RUN_WAITING;
    run->planned = run->length;
    run->blocks = st_alloc(final_blocks(ledger, run->limit), sizeof *run->blocks);
    list_insert(&ledger->runs[ST_RUN_WAITING], run, NULL);
}

void st_ledger_move(st_ledger *ledger, st_run *run, st_run_state state) {
    list_remove(&ledger->runs[run->state], run);
    run->state = state;
    /* A run that waits again is older than all that have never run. */
    st_run *next = state == ST_RUN_WAITING ? ledger->runs[state].first : NULL;
    list_insert(&ledger->runs[state], run, next);
}

bool st_ledger_admit(st_ledger *ledger, st_run_state state) {
    st_run *run = ledger->runs[ST_RUN_WAITING].first;
    if (!run || ledger->free_slot_count == 0 || ledger->runs[ST_RUN_PREEMPTED].count > 0)
        return false;
    uint32_t count = st_ledger_blocks_for(ledger, run->length);
    if (count + ledger->growing > st_block_pool_available(ledger->pool) ||
        !st_block_pool_take(ledger->pool, count, run->blocks))
        return false;
    set_block_count(ledger, run, count);
    run->slot = ledger->free_slots[--ledger->free_slot_count];
    run->has_slot = true;
    st_ledger_move(ledger, run, state);
    return true;
}

bool st_ledger_grow(st_ledger *ledger, st_run *run) {
    ST_ASSERT(run->block_count < final_blocks(ledger, run->limit));
    if (!st_block_pool_take(ledger->pool, 1, &run->blocks[run->block_count]))
        return false;
    set_block_count(ledger, run, run->block_count + 1);
    return true;
}

void st_ledger_release_slot(st_ledger *ledger, st_run *run) {
    if (run->has_slot)
        ledger->free_slots[ledger->free_slot_count++] = run->slot;
    run->has_slot = run->drawing = false;
}

static void settle_run(st_ledger *ledger, st_run *run) {
    if (run->steps_in_flight > 0)
        return;
    st_block_pool_release(ledger->pool, run->blocks, run->block_count);
    set_block_count(ledger, run, 0);
    st_ledger_release_slot(ledger, run);
    run->cached = 0;
    run->planned = run->length;
    st_ledger_move(ledger, run, run->state == ST_RUN_ENDED ? ST_RUN_RELEASED : ST_RUN_WAITING);
}

static void settle_list(st_ledger *ledger, st_run_state state) {
    for (st_run *run = ledger->runs[state].first, *next = NULL; run; run = next) {
        next = run->next;
        settle_run(ledger, run);
    }
}

void st_ledger_settle(st_ledger *ledger) {
    settle_list(ledger, ST_RUN_PREEMPTED);
    settle_list(ledger, ST_RUN_ENDED);
}

void st_ledger_preempt(st_ledger *ledger, st_run *run) {
    ledger->preemptions++;
    st_ledger_move(ledger, run, ST_RUN_PREEMPTED);
    settle_run(ledger, run);
}

void st_ledger_end(st_ledger *ledger, st_run *run) {
    st_ledger_move(ledger, run, ST_RUN_ENDED);
    settle_run(ledger, run);
}

void st_ledger_cancel(st_ledger *ledger, st_run *run) {
    if (run->state == ST_RUN_RECEIVING)
        run->cancelled = true;
    else if (run->state < ST_RUN_SENDING)
        st_ledger_end(ledger, run);
}

st_run *st_ledger_collect(st_ledger *ledger) {
    st_run *run = ledger->runs[ST_RUN_RELEASED].first;
    if (!run)
        return NULL;
    list_remove(&ledger->runs[ST_RUN_RELEASED], run);
    free(run->blocks);
    run->blocks = NULL;
    return run;
}

uint32_t st_ledger_blocks_leaving(const st_ledger *ledger) {
    static const st_run_state LEAVING[] = {ST_RUN_PREEMPTED, ST_RUN_FINISHING, ST_RUN_ENDED};
    uint32_t blocks = 0;
    for (size_t i = 0; i < ST_COUNT(LEAVING); i++)
        for (const st_run *run = ledger->runs[LEAVING[i]].first; run; run = run->next)
            blocks += run->block_count;
    return blocks;
}
