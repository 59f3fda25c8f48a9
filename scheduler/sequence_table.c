#include "scheduler/sequence_table.h"

#include <stdlib.h>
#include <sys/queue.h>

#include "base/error.h"

/* An id is a serial number above a slot's index, so finding one needs no hashing. */
enum { SLOT_BITS = 24, SLOT_MASK = (1 << SLOT_BITS) - 1 };

/* Entries are kept for reuse until the table is freed. */
typedef struct table_entry {
    st_sequence sequence;
    void *owner; /* NULL while the slot is vacant */
    bool queued;
    double queued_since_s;
    TAILQ_ENTRY(table_entry) by_age, in_queue;
} table_entry;

struct st_sequence_table {
    st_sequence_context context;
    ST_VECTOR(table_entry *) slots;
    ST_VECTOR(uint32_t) vacant;
    TAILQ_HEAD(, table_entry) by_age, queue;
    size_t queued;
    uint64_t serial;
};

st_sequence_table *st_sequence_table_create(uint32_t worker_count) {
    st_sequence_table *table = st_alloc(1, sizeof *table);
    table->context.router = st_router_create(worker_count);
    TAILQ_INIT(&table->by_age);
    TAILQ_INIT(&table->queue);
    return table;
}

void st_sequence_table_free(st_sequence_table *table) {
    for (size_t i = 0; i < table->slots.count; i++)
        free(table->slots.items[i]);
    free(table->slots.items);
    free(table->vacant.items);
    free(table->context.orders.items);
    st_router_free(table->context.router);
    free(table);
}

st_orders *st_sequence_table_orders(st_sequence_table *table) {
    return &table->context.orders;
}

const st_router *st_sequence_table_router(const st_sequence_table *table) {
    return table->context.router;
}

size_t st_sequence_table_queued(const st_sequence_table *table) {
    return table->queued;
}

static table_entry *find(const st_sequence_table *table, uint64_t id) {
    size_t slot = id & SLOT_MASK;
    table_entry *entry = slot < table->slots.count ? table->slots.items[slot] : NULL;
    return entry && entry->owner && entry->sequence.id == id ? entry : NULL;
}

static void enqueue(st_sequence_table *table, table_entry *entry, double now_s) {
    if (entry->queued)
        return;
    entry->queued = true;
    entry->queued_since_s = now_s;
    TAILQ_INSERT_TAIL(&table->queue, entry, in_queue);
    table->queued++;
}

static void dequeue(st_sequence_table *table, table_entry *entry) {
    if (!entry->queued)
        return;
    entry->queued = false;
    TAILQ_REMOVE(&table->queue, entry, in_queue);
    table->queued--;
}

static void place_if_possible(st_sequence_table *table, table_entry *entry) {
    if (entry->sequence.phase == ST_SEQUENCE_UNPLACED &&
        st_router_has_workers(table->context.router))
        st_sequence_place(&entry->sequence, &table->context);
}

static void forget(st_sequence_table *table, table_entry *entry) {
    dequeue(table, entry);
    TAILQ_REMOVE(&table->by_age, entry, by_age);
    entry->owner = NULL;
    ST_PUSH(&table->vacant, (uint32_t)(entry->sequence.id & SLOT_MASK));
}

static uint32_t take_slot(st_sequence_table *table) {
    if (table->vacant.count > 0)
        return table->vacant.items[--table->vacant.count];
    ST_ASSERT(table->slots.count <= SLOT_MASK);
    ST_PUSH(&table->slots, st_alloc(1, sizeof(table_entry)));
    return (uint32_t)table->slots.count - 1;
}

uint64_t st_sequence_table_add(st_sequence_table *table, uint32_t prompt_count, uint32_t max_tokens,
                               void *owner, double now_s) {
    ST_ASSERT(owner);
    uint32_t slot = take_slot(table);
    uint64_t id = ++table->serial << SLOT_BITS | slot;
    table_entry *entry = table->slots.items[slot];
    *entry =
        (table_entry){.sequence = st_sequence_start(id, prompt_count, max_tokens), .owner = owner};
    TAILQ_INSERT_TAIL(&table->by_age, entry, by_age);
    enqueue(table, entry, now_s);
    place_if_possible(table, entry);
    return id;
}

void st_sequence_table_cancel(st_sequence_table *table, uint64_t id) {
    table_entry *entry = find(table, id);
    if (!entry)
        return;
    st_sequence_cancel(&entry->sequence, &table->context);
    forget(table, entry);
}

void *st_sequence_table_owner(const st_sequence_table *table, uint64_t id) {
    const table_entry *entry = find(table, id);
    return entry ? entry->owner : NULL;
}

void *st_sequence_table_oldest(const st_sequence_table *table) {
    const table_entry *entry = TAILQ_FIRST(&table->by_age);
    return entry ? entry->owner : NULL;
}

void *st_sequence_table_queued_before(const st_sequence_table *table, double time_s) {
    const table_entry *entry = TAILQ_FIRST(&table->queue);
    return entry && entry->queued_since_s < time_s ? entry->owner : NULL;
}

void *st_sequence_table_hear(st_sequence_table *table, uint32_t worker, uint64_t id,
                             uint32_t attempt) {
    table_entry *entry = find(table, id);
    if (!entry || !st_sequence_heeds(&entry->sequence, worker, attempt))
        return NULL;
    dequeue(table, entry);
    return entry->owner;
}

void st_sequence_table_migrated(st_sequence_table *table, uint64_t id) {
    table_entry *entry = find(table, id);
    ST_ASSERT(entry);
    st_sequence_migrated(&entry->sequence);
}

void st_sequence_table_advance(st_sequence_table *table, uint64_t id, bool stops) {
    table_entry *entry = find(table, id);
    ST_ASSERT(entry);
    st_sequence_advance(&entry->sequence, stops, &table->context);
    if (entry->sequence.phase == ST_SEQUENCE_ENDED)
        forget(table, entry);
}

void st_sequence_table_worker_up(st_sequence_table *table, uint32_t worker, st_role role) {
    st_router_set_up(table->context.router, worker, role);
    for (table_entry *entry = TAILQ_FIRST(&table->by_age); entry; entry = TAILQ_NEXT(entry, by_age))
        place_if_possible(table, entry);
}

void st_sequence_table_worker_down(st_sequence_table *table, uint32_t worker, double now_s) {
    st_router_set_down(table->context.router, worker);
    for (table_entry *entry = TAILQ_FIRST(&table->by_age); entry;
         entry = TAILQ_NEXT(entry, by_age)) {
        st_sequence_lose_worker(&entry->sequence, worker, &table->context);
        if (entry->sequence.phase == ST_SEQUENCE_UNPLACED)
            enqueue(table, entry, now_s);
        place_if_possible(table, entry);
    }
}

void st_sequence_table_set_link(st_sequence_table *table, uint32_t from, uint32_t to, bool up) {
    st_router_set_link(table->context.router, from, to, up);
}
