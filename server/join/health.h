/* An agent's /health and /ready, for an orchestrator's probes. */
#pragma once

#include "server/http/http.h"

typedef struct {
    const char *not_ready; /* the owner keeps it current: why, or NULL */
    uint32_t port;         /* 0 picks one, at the first call */
    st_http_server *loopback, *advertised;
} st_health;

bool st_health_listen_on_loopback(st_health *health, uv_loop_t *loop, st_error *error);
/* After that, and in place of any earlier address. */
bool st_health_listen_on(st_health *health, uv_loop_t *loop, const char *host, st_error *error);
void st_health_close(st_health *health);
