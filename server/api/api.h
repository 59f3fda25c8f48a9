/* The HTTP routes, and what they may see of the front. */
#pragma once

#include "server/http/http.h"
#include "server/supervisor.h"

typedef enum { ST_API_STARTING, ST_API_SERVING, ST_API_DRAINING } st_api_phase;

typedef struct {
    uv_loop_t *loop;
    const st_config *config;
    const st_served_model *served;
    st_supervisor *supervisor; /* NULL until the model is on disk */
    st_api_phase phase;
} st_api;

/* The HTTP server's handler; `context` is an st_api. */
void st_api_handle(void *context, st_http_exchange *exchange);

/* Whether new requests are taken now. */
bool st_api_is_open(const st_api *api, st_failure *failure);

void st_api_generate(st_api *api, st_http_exchange *exchange);
void st_api_status(st_api *api, st_http_exchange *exchange);
