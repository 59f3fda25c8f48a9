#include "scheduler/router.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/memory.h"

typedef struct {
    bool up;
    st_role role;
    uint32_t links; /* that are up, and lead from it */
    st_worker_load load;
} routed_worker;

struct st_router {
    routed_worker *workers;
    uint32_t count, up_count;
    bool *linked; /* [from][to] */
};

st_router *st_router_create(uint32_t worker_count) {
    st_router *router = st_alloc(1, sizeof *router);
    router->workers = st_alloc(worker_count, sizeof *router->workers);
    router->linked = st_alloc((size_t)worker_count * worker_count, sizeof *router->linked);
    router->count = worker_count;
    return router;
}

void st_router_free(st_router *router) {
    free(router->linked);
    free(router->workers);
    free(router);
}

void st_router_set_up(st_router *router, uint32_t worker, st_role role) {
    ST_ASSERT(worker < router->count && !router->workers[worker].up);
    router->workers[worker].up = true;
    router->workers[worker].role = role;
    router->up_count++;
}

void st_router_set_down(st_router *router, uint32_t worker) {
    ST_ASSERT(worker < router->count && router->workers[worker].up);
    for (uint32_t other = 0; other < router->count; other++) {
        st_router_set_link(router, worker, other, false);
        st_router_set_link(router, other, worker, false);
    }
    router->workers[worker].up = false;
    router->up_count--;
}

bool st_router_has_workers(const st_router *router) {
    return router->up_count > 0;
}

bool st_router_is_linked(const st_router *router, uint32_t from, uint32_t to) {
    ST_ASSERT(from < router->count && to < router->count);
    return router->linked[(size_t)from * router->count + to];
}

void st_router_set_link(st_router *router, uint32_t from, uint32_t to, bool up) {
    if (st_router_is_linked(router, from, to) == up)
        return;
    ST_ASSERT(from != to && router->workers[from].up && router->workers[to].up);
    router->linked[(size_t)from * router->count + to] = up;
    if (up)
        router->workers[from].links++;
    else
        router->workers[from].links--;
}

void st_router_add_load(st_router *router, uint32_t worker, st_worker_load change) {
    ST_ASSERT(worker < router->count);
    st_worker_load *load = &router->workers[worker].load;
    load->prefill_tokens += change.prefill_tokens;
    load->decode_tokens += change.decode_tokens;
    ST_ASSERT(load->prefill_tokens >= 0 && load->decode_tokens >= 0);
}

st_worker_load st_router_load(const st_router *router, uint32_t worker) {
    ST_ASSERT(worker < router->count);
    return router->workers[worker].load;
}

static bool has_linked_prefill_worker(const st_router *router) {
    for (uint32_t i = 0; i < router->count; i++)
        if (router->workers[i].role == ST_ROLE_PREFILL && router->workers[i].links > 0)
            return true;
    return false;
}

static bool is_suited_to_prompts(const routed_worker *worker, bool prefill_pool_works) {
    if (worker->role == ST_ROLE_PREFILL)
        return worker->links > 0;
    return worker->role == ST_ROLE_BOTH || !prefill_pool_works;
}

static bool is_better_for_prompt(const routed_worker *a, const routed_worker *b,
                                 bool prefill_pool_works) {
    bool a_suited = is_suited_to_prompts(a, prefill_pool_works);
    if (a_suited != is_suited_to_prompts(b, prefill_pool_works))
        return a_suited;
    if (a->load.prefill_tokens != b->load.prefill_tokens)
        return a->load.prefill_tokens < b->load.prefill_tokens;
    return a->load.decode_tokens < b->load.decode_tokens;
}

static uint32_t pick_prefill(const st_router *router) {
    const routed_worker *workers = router->workers;
    bool prefill_pool_works = has_linked_prefill_worker(router);
    uint32_t best = ST_NO_WORKER;
    for (uint32_t i = 0; i < router->count; i++)
        if (workers[i].up &&
            (best == ST_NO_WORKER ||
             is_better_for_prompt(&workers[i], &workers[best], prefill_pool_works)))
            best = i;
    return best;
}

static uint32_t pick_decode(const st_router *router, uint32_t prefill) {
    const routed_worker *workers = router->workers;
    uint32_t best = prefill;
    for (uint32_t i = 0; i < router->count; i++)
        if (st_router_is_linked(router, prefill, i) &&
            (best == prefill || workers[i].load.decode_tokens < workers[best].load.decode_tokens))
            best = i;
    return best;
}

st_route st_router_pick(const st_router *router) {
    ST_ASSERT(st_router_has_workers(router));
    uint32_t prefill = pick_prefill(router);
    bool hands_over = router->workers[prefill].role == ST_ROLE_PREFILL;
    return (st_route){prefill, hands_over ? pick_decode(router, prefill) : prefill};
}
