#include <criterion/criterion.h>
#include <stdlib.h>

#include "base/random.h"
#include "scheduler/sequence_table.h"

#define NONE ST_NO_WORKER

enum { PREFILL, DECODE };

static st_sequence_table *table;
static int owner;
static size_t orders_seen;

static void start_pair(void) {
    table = st_sequence_table_create(2);
    st_sequence_table_worker_up(table, PREFILL, ST_ROLE_PREFILL);
    st_sequence_table_worker_up(table, DECODE, ST_ROLE_DECODE);
    st_sequence_table_set_link(table, PREFILL, DECODE, true);
}

static void end_pair(void) {
    cr_expect_eq(orders_seen, st_sequence_table_orders(table)->count, "there are further orders");
    st_sequence_table_free(table);
}

static st_order next_order(void) {
    st_orders *orders = st_sequence_table_orders(table);
    cr_assert_lt(orders_seen, orders->count, "an order is missing");
    return orders->items[orders_seen++];
}

static void expect_submit(uint32_t worker, uint32_t attempt, uint32_t hand_to, uint32_t take_from) {
    st_order order = next_order();
    cr_expect(order.type == ST_ORDER_SUBMIT && order.worker == worker && order.attempt == attempt &&
                  order.hand_to == hand_to && order.take_from == take_from,
              "order %zu differs", orders_seen);
}

static void expect_cancel(uint32_t worker, uint32_t attempt) {
    st_order order = next_order();
    cr_expect(order.type == ST_ORDER_CANCEL && order.worker == worker && order.attempt == attempt,
              "order %zu differs", orders_seen);
}

static void give_token(uint32_t worker, uint64_t id, uint32_t attempt, bool stops) {
    cr_assert_eq(st_sequence_table_hear(table, worker, id, attempt), &owner);
    st_sequence_table_advance(table, id, stops);
}

static uint64_t add_prefilling(void) {
    uint64_t id = st_sequence_table_add(table, 10, 5, &owner, 0);
    expect_submit(PREFILL, 1, DECODE, NONE);
    return id;
}

static uint64_t add_migrating(void) {
    uint64_t id = add_prefilling();
    give_token(PREFILL, id, 1, false);
    expect_submit(DECODE, 1, NONE, PREFILL);
    return id;
}

TestSuite(sequence_table, .init = start_pair, .fini = end_pair);

Test(sequence_table, a_sequence_is_handed_over_and_ends_at_its_limit) {
    uint64_t id = add_migrating();
    cr_expect_null(st_sequence_table_hear(table, PREFILL, id, 1));
    st_sequence_table_migrated(table, id);
    for (int i = 0; i < 4; i++)
        give_token(DECODE, id, 1, false);
    cr_expect_null(st_sequence_table_owner(table, id));
}

Test(sequence_table, nothing_moves_when_the_first_token_is_the_last) {
    give_token(PREFILL, add_prefilling(), 1, true);
    st_sequence_table_add(table, 10, 1, &owner, 0);
    expect_submit(PREFILL, 1, NONE, NONE);
}

Test(sequence_table, cancelling_a_migration_tells_both_ends) {
    uint64_t id = add_migrating();
    st_sequence_table_cancel(table, id);
    expect_cancel(DECODE, 1);
    expect_cancel(PREFILL, 1);
    cr_expect_null(st_sequence_table_hear(table, DECODE, id, 1));
}

Test(sequence_table, the_source_is_released_if_its_blocks_were_recomputed) {
    give_token(DECODE, add_migrating(), 1, false);
    expect_cancel(PREFILL, 1);
}

Test(sequence_table, a_lost_link_turns_the_hand_off_into_recomputing) {
    uint64_t id = add_prefilling();
    st_sequence_table_set_link(table, PREFILL, DECODE, false);
    give_token(PREFILL, id, 1, false);
    expect_cancel(PREFILL, 1);
    expect_submit(DECODE, 1, NONE, NONE);
}

Test(sequence_table, a_token_of_an_earlier_attempt_is_dropped) {
    uint64_t id = add_prefilling();
    st_sequence_table_worker_down(table, DECODE, 0);
    expect_cancel(PREFILL, 1);
    expect_submit(PREFILL, 2, NONE, NONE);
    cr_expect_null(st_sequence_table_hear(table, PREFILL, id, 1));
    cr_expect_eq(st_sequence_table_hear(table, PREFILL, id, 2), &owner);
}

Test(sequence_table, losing_the_source_does_not_restart_a_sequence) {
    uint64_t id = add_migrating();
    st_sequence_table_worker_down(table, PREFILL, 0);
    give_token(DECODE, id, 1, false);
}

Test(sequence_table, a_reused_slot_does_not_answer_to_the_old_id) {
    uint64_t old = add_prefilling();
    give_token(PREFILL, old, 1, true);
    cr_expect_gt(add_prefilling(), old);
    cr_expect_null(st_sequence_table_hear(table, PREFILL, old, 1));
    st_sequence_table_cancel(table, old);
}

Test(sequence_table, a_sequence_is_queued_until_heard_of_and_again_once_its_worker_dies) {
    uint64_t id = add_prefilling();
    cr_expect_null(st_sequence_table_queued_before(table, 0));
    cr_expect_eq(st_sequence_table_queued_before(table, 1), &owner);
    st_sequence_table_hear(table, PREFILL, id, 1);
    cr_expect_eq(st_sequence_table_queued(table), 0);

    st_sequence_table_worker_down(table, PREFILL, 50);
    expect_submit(DECODE, 2, NONE, NONE);
    st_sequence_table_worker_down(table, DECODE, 60);
    cr_expect_eq(st_sequence_table_queued(table), 1);
    cr_expect_null(st_sequence_table_queued_before(table, 50));
    cr_expect_eq(st_sequence_table_queued_before(table, 51), &owner);
    st_sequence_table_worker_up(table, DECODE, ST_ROLE_DECODE);
    expect_submit(DECODE, 3, NONE, NONE);
}

/* The rest is a seeded run against fake workers, whose reports arrive late. */

enum { WORKERS = 5, CLIENTS = 24, EVENTS = 1500, SEEDS = 300 };

static const st_role ROLES[WORKERS] = {ST_ROLE_PREFILL, ST_ROLE_PREFILL, ST_ROLE_DECODE,
                                       ST_ROLE_DECODE, ST_ROLE_BOTH};

typedef struct {
    uint64_t id;
    uint32_t received, wanted;
    bool left;
} fake_client;

typedef struct {
    enum { ABSENT, COMPUTING, KEEPING } state;
    uint32_t attempt, position, hand_to, take_from;
} fake_run;

typedef struct {
    uint32_t client, attempt, position;
    bool migrated; /* instead of a token */
} fake_report;

typedef struct {
    bool up;
    fake_run runs[CLIENTS];
    ST_VECTOR(fake_report) sent;
    size_t delivered;
} fake_worker;

typedef struct {
    uint64_t seed, draws;
    st_sequence_table *table;
    fake_worker workers[WORKERS];
    fake_client clients[CLIENTS];
    uint32_t client_count;
} fake_cluster;

#define CHECK(cluster, condition)                                                                  \
    ((condition) ? (void)0 : report_failure((cluster)->seed, #condition))

static void report_failure(uint64_t seed, const char *condition) {
    cr_assert_fail("seed %u: %s", (unsigned)seed, condition);
}

static uint32_t draw(fake_cluster *cluster, uint32_t bound) {
    return (uint32_t)(st_random_bits(cluster->seed, cluster->draws++) % bound);
}

static void obey(fake_cluster *cluster) {
    st_orders *orders = st_sequence_table_orders(cluster->table);
    for (size_t i = 0; i < orders->count; i++) {
        st_order order = orders->items[i];
        uint32_t client = 0;
        while (cluster->clients[client].id != order.id)
            client++;
        fake_run *run = &cluster->workers[order.worker].runs[client];
        CHECK(cluster, cluster->workers[order.worker].up);
        if (order.type == ST_ORDER_SUBMIT) {
            CHECK(cluster, run->state == ABSENT);
            *run = (fake_run){COMPUTING, order.attempt, cluster->clients[client].received,
                              order.hand_to, order.take_from};
        } else if (run->attempt == order.attempt) {
            run->state = ABSENT;
        }
    }
    orders->count = 0;
}

static void compute(fake_cluster *cluster, fake_worker *worker, uint32_t client) {
    fake_run *run = &worker->runs[client];
    if (run->state != COMPUTING)
        return;
    fake_run *source =
        run->take_from == NONE ? NULL : &cluster->workers[run->take_from].runs[client];
    if (source && source->state == KEEPING && draw(cluster, 4) > 0) {
        source->state = ABSENT;
        ST_PUSH(&worker->sent, (fake_report){client, run->attempt, .migrated = true});
    }
    run->take_from = NONE;
    ST_PUSH(&worker->sent, (fake_report){client, run->attempt, run->position++, false});
    if (run->position == cluster->clients[client].wanted)
        run->state = ABSENT;
    else if (run->hand_to != NONE)
        run->state = KEEPING;
}

static void deliver(fake_cluster *cluster, uint32_t index) {
    fake_worker *worker = &cluster->workers[index];
    while (worker->delivered < worker->sent.count) {
        fake_report report = worker->sent.items[worker->delivered++];
        fake_client *client = &cluster->clients[report.client];
        if (!st_sequence_table_hear(cluster->table, index, client->id, report.attempt))
            continue;
        CHECK(cluster, !client->left);
        if (report.migrated) {
            st_sequence_table_migrated(cluster->table, client->id);
            continue;
        }
        CHECK(cluster, report.position == client->received);
        st_sequence_table_advance(cluster->table, client->id, ++client->received == client->wanted);
        obey(cluster);
    }
}

static void toggle_worker(fake_cluster *cluster, uint32_t index) {
    fake_worker *worker = &cluster->workers[index];
    free(worker->sent.items);
    *worker = (fake_worker){.up = !worker->up};
    if (worker->up)
        st_sequence_table_worker_up(cluster->table, index, ROLES[index]);
    else
        st_sequence_table_worker_down(cluster->table, index, 0);
}

static void happen(fake_cluster *cluster) {
    uint32_t kind = draw(cluster, 100), worker = draw(cluster, WORKERS);
    uint32_t from = draw(cluster, 2), client = draw(cluster, CLIENTS);
    bool up = cluster->workers[worker].up;
    if (kind < 2 && cluster->client_count < CLIENTS) {
        fake_client *added = &cluster->clients[cluster->client_count++];
        added->wanted = 1 + draw(cluster, 6);
        added->id = st_sequence_table_add(cluster->table, 1 + draw(cluster, 100),
                                          added->wanted + draw(cluster, 2), added, 0);
    } else if (kind == 2 && client < cluster->client_count) {
        cluster->clients[client].left = true;
        st_sequence_table_cancel(cluster->table, cluster->clients[client].id);
    } else if (kind == 3 || (kind < 8 && !up)) {
        toggle_worker(cluster, worker);
    } else if (kind < 25 && worker >= 2 && up && cluster->workers[from].up) {
        st_sequence_table_set_link(cluster->table, from, worker, kind > 9);
    } else if (kind < 35) {
        deliver(cluster, worker);
    } else {
        compute(cluster, &cluster->workers[worker], client);
    }
    obey(cluster);
}

static void finish_everything(fake_cluster *cluster) {
    if (!cluster->workers[0].up)
        toggle_worker(cluster, 0);
    obey(cluster);
    for (int round = 0; round < 8; round++)
        for (uint32_t worker = 0; worker < WORKERS; worker++) {
            for (uint32_t client = 0; client < CLIENTS; client++)
                compute(cluster, &cluster->workers[worker], client);
            deliver(cluster, worker);
        }
}

static void check_nothing_is_left(const fake_cluster *cluster) {
    CHECK(cluster, !st_sequence_table_oldest(cluster->table));
    CHECK(cluster, st_sequence_table_queued(cluster->table) == 0);
    for (const fake_client *client = cluster->clients; client < cluster->clients + CLIENTS;
         client++)
        CHECK(cluster, client->left || client->received == client->wanted);
    for (uint32_t worker = 0; worker < WORKERS; worker++) {
        st_worker_load load = st_router_load(st_sequence_table_router(cluster->table), worker);
        CHECK(cluster, load.prefill_tokens == 0 && load.decode_tokens == 0);
        for (uint32_t client = 0; client < CLIENTS; client++)
            CHECK(cluster, cluster->workers[worker].runs[client].state == ABSENT);
    }
}

Test(sequence_faults, no_token_is_lost_or_repeated_and_nothing_stays_held) {
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        fake_cluster cluster = {.seed = seed, .table = st_sequence_table_create(WORKERS)};
        for (int i = 0; i < EVENTS; i++)
            happen(&cluster);
        finish_everything(&cluster);
        check_nothing_is_left(&cluster);
        for (uint32_t worker = 0; worker < WORKERS; worker++)
            free(cluster.workers[worker].sent.items);
        st_sequence_table_free(cluster.table);
    }
}
