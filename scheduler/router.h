/* Which workers a sequence should go to. The router knows each worker's role, which links are up,
 * and how much work has been sent to each and is not yet done. Workers are indexes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/role.h"

#define ST_NO_WORKER UINT32_MAX

typedef struct st_router st_router;

/* The two are equal when one worker runs the whole sequence. */
typedef struct {
    uint32_t prefill, decode;
} st_route;

typedef struct {
    int64_t prefill_tokens; /* still to be read */
    int64_t decode_tokens;  /* held, or about to be, by sequences that decode there */
} st_worker_load;

/* Every worker starts down. */
st_router *st_router_create(uint32_t worker_count);
void st_router_free(st_router *router);

void st_router_set_up(st_router *router, uint32_t worker, st_role role);
/* Its links go down with it. */
void st_router_set_down(st_router *router, uint32_t worker);
bool st_router_has_workers(const st_router *router);

/* A link carries blocks one way, between two workers that are up. */
void st_router_set_link(st_router *router, uint32_t from, uint32_t to, bool up);
bool st_router_is_linked(const st_router *router, uint32_t from, uint32_t to);

/* Negative amounts take back what was added. */
void st_router_add_load(st_router *router, uint32_t worker, st_worker_load change);
st_worker_load st_router_load(const st_router *router, uint32_t worker);

/* The least loaded worker that reads prompts, and the least loaded one that it can hand over to.
 * When a pool is gone or out of reach, the other does both jobs. Some worker must be up. Takes time
 * linear in the number of workers. */
st_route st_router_pick(const st_router *router);
