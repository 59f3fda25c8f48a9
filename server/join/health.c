#include "server/join/health.h"

#include <string.h>

#include "base/log.h"

static const char LOOPBACK[] = "127.0.0.1";

static const st_http_limits LIMITS = {
    .head_bytes = 8 << 10,
    .body_bytes = 1 << 10,
    .buffered_bytes = 1 << 20,
    .connections = 64,
    .refused_connections = 8,
    .grace_ms = 1000,
    .read_timeout_ms = 5000,
    .write_timeout_ms = 5000,
    .idle_timeout_ms = 60000,
    .filler_ms = 15000,
};

static void answer(void *context, st_http_exchange *exchange) {
    const st_health *health = context;
    bool asks_ready = st_str_is(st_http_path(exchange), "/ready");
    st_failure failure;
    if (strcmp(st_http_method(exchange), "GET") != 0 ||
        (!asks_ready && !st_str_is(st_http_path(exchange), "/health"))) {
        st_failure_set(&failure, 404, "not_found", NULL,
                       "a worker answers only GET /health and GET /ready; send the rest to the "
                       "front");
    } else if (asks_ready && health->not_ready) {
        st_failure_set(&failure, 503, "not_ready", NULL, "%s", health->not_ready);
    } else {
        st_http_reply(exchange, 200, "application/json",
                      asks_ready ? ST_STR("{\"status\":\"ready\"}\n")
                                 : ST_STR("{\"status\":\"ok\"}\n"));
        return;
    }
    st_http_reply_failure(exchange, &failure);
}

static bool listen_on(st_health *health, st_http_server **server, uv_loop_t *loop, const char *host,
                      st_error *error) {
    *server =
        st_http_server_create(loop, LIMITS, (st_http_handler){.answer = answer, .context = health});
    if (!st_http_server_listen(*server, host, &health->port, error))
        return st_fail(error, "cannot listen on %s port %u; choose another with --health-port",
                       host, health->port);
    st_log(ST_LOG_INFO, "answering probes on %s port %u", host, health->port);
    return true;
}

static void close_server(st_http_server **server) {
    if (*server)
        st_http_server_close(*server);
    *server = NULL;
}

bool st_health_listen_on_loopback(st_health *health, uv_loop_t *loop, st_error *error) {
    return listen_on(health, &health->loopback, loop, LOOPBACK, error);
}

bool st_health_listen_on(st_health *health, uv_loop_t *loop, const char *host, st_error *error) {
    close_server(&health->advertised);
    return !health->loopback || strcmp(host, LOOPBACK) == 0 ||
           listen_on(health, &health->advertised, loop, host, error);
}

void st_health_close(st_health *health) {
    close_server(&health->loopback);
    close_server(&health->advertised);
}
