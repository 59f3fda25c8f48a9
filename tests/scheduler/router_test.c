#include <criterion/criterion.h>

#include "base/memory.h"
#include "scheduler/router.h"

#define P ST_ROLE_PREFILL
#define D ST_ROLE_DECODE
#define B ST_ROLE_BOTH
#define CLUSTER(...) cluster((st_role[]){__VA_ARGS__}, ST_COUNT(((st_role[]){__VA_ARGS__})))

static st_router *router;

/* All are up, and each prefill worker is linked to each of the others. */
static void cluster(const st_role *roles, uint32_t count) {
    router = st_router_create(count);
    for (uint32_t i = 0; i < count; i++)
        st_router_set_up(router, i, roles[i]);
    for (uint32_t from = 0; from < count; from++)
        for (uint32_t to = 0; to < count; to++)
            st_router_set_link(router, from, to, roles[from] == P && roles[to] != P);
}

static void free_router(void) {
    st_router_free(router);
}

static void expect_route(uint32_t prefill, uint32_t decode) {
    st_route route = st_router_pick(router);
    cr_expect(route.prefill == prefill && route.decode == decode, "got %u to %u, not %u to %u",
              route.prefill, route.decode, prefill, decode);
}

TestSuite(router, .fini = free_router);

Test(router, picks_the_least_loaded_of_each_pool) {
    CLUSTER(P, P, D, D, D);
    expect_route(0, 2);
    st_router_add_load(router, 0, (st_worker_load){.prefill_tokens = 10});
    st_router_add_load(router, 2, (st_worker_load){.decode_tokens = 10});
    st_router_add_load(router, 3, (st_worker_load){.decode_tokens = 5});
    expect_route(1, 4);
    st_router_add_load(router, 0, (st_worker_load){.prefill_tokens = -10});
    st_router_add_load(router, 4, (st_worker_load){.decode_tokens = 6});
    expect_route(0, 3);
}

Test(router, a_both_worker_keeps_what_it_prefills) {
    CLUSTER(B, B);
    st_router_add_load(router, 0, (st_worker_load){.decode_tokens = 1});
    expect_route(1, 1);
}

Test(router, a_both_worker_serves_in_either_pool) {
    CLUSTER(P, B);
    expect_route(0, 1);
    st_router_add_load(router, 0, (st_worker_load){.prefill_tokens = 1});
    expect_route(1, 1);
}

Test(router, decode_workers_take_no_prompts_while_prefill_works) {
    CLUSTER(D, P);
    st_router_add_load(router, 1, (st_worker_load){.prefill_tokens = 1000000});
    expect_route(1, 0);
}

Test(router, either_pool_does_both_jobs_when_the_other_is_gone) {
    CLUSTER(P, D);
    st_router_set_down(router, 0);
    expect_route(1, 1);
    st_router_set_down(router, 1);
    cr_expect(!st_router_has_workers(router));
    st_router_set_up(router, 0, P);
    expect_route(0, 0);
}

Test(router, blocks_go_only_over_links_that_are_up) {
    CLUSTER(P, P, D, D);
    st_router_set_link(router, 0, 2, false);
    expect_route(0, 3);
    st_router_set_link(router, 0, 3, false);
    expect_route(1, 2);
    st_router_set_down(router, 1);
    expect_route(2, 2);
}

Test(router, a_restarted_worker_has_no_links) {
    CLUSTER(P, D, D);
    st_router_set_down(router, 1);
    st_router_set_up(router, 1, D);
    cr_expect(!st_router_is_linked(router, 0, 1));
    expect_route(0, 2);
}
