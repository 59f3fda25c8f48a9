#include "server/api/api.h"

#include <string.h>

bool st_api_is_open(const st_api *api, st_failure *failure) {
    if (api->phase == ST_API_STARTING)
        return st_refuse(failure, 503, "not_ready", NULL,
                         "the model is not loaded yet; retry when /ready answers 200");
    if (api->phase == ST_API_DRAINING)
        return st_refuse(failure, 503, "shutting_down", NULL,
                         "the server is shutting down; retry on another, or once it is back");
    return true;
}

static void health(st_api *api, st_http_exchange *exchange) {
    (void)api;
    st_http_reply(exchange, 200, "application/json", ST_STR("{\"status\":\"ok\"}\n"));
}

static bool is_ready(const st_api *api, st_failure *failure) {
    return st_api_is_open(api, failure) &&
           (st_dispatcher_has_workers(st_supervisor_dispatcher(api->supervisor)) ||
            st_refuse(failure, 503, "not_ready", NULL,
                      "every worker is down or restarting; the server's log says why"));
}

static void ready(st_api *api, st_http_exchange *exchange) {
    st_failure failure;
    if (is_ready(api, &failure))
        st_http_reply(exchange, 200, "application/json", ST_STR("{\"status\":\"ready\"}\n"));
    else
        st_http_reply_failure(exchange, &failure);
}

typedef struct {
    const char *method, *path;
    void (*answer)(st_api *api, st_http_exchange *exchange);
} api_route;

static const api_route ROUTES[] = {
    {"POST", "/generate", st_api_generate},
    {"GET", "/health", health},
    {"GET", "/ready", ready},
    {"GET", "/admin/status", st_api_status},
};

static void refuse_path(st_http_exchange *exchange) {
    st_buf known = {0};
    for (size_t i = 0; i < ST_COUNT(ROUTES); i++)
        st_buf_printf(&known, "%s%s %s", i ? ", " : "", ROUTES[i].method, ROUTES[i].path);
    st_str path = st_http_path(exchange);
    st_failure failure;
    st_failure_set(&failure, 404, "not_found", NULL, "there is no route %.*s; the routes are %s",
                   (int)ST_MIN(path.length, 100), path.data, known.data);
    st_buf_free(&known);
    st_http_reply_failure(exchange, &failure);
}

static void refuse_method(st_http_exchange *exchange, const api_route *route) {
    st_failure failure;
    st_failure_set(&failure, 405, "method_not_allowed", NULL, "%s takes %s, not %s", route->path,
                   route->method, st_http_method(exchange));
    st_http_add_header(exchange, "Allow",
                       strcmp(route->method, "GET") == 0 ? "GET, HEAD" : route->method);
    st_http_reply_failure(exchange, &failure);
}

void st_api_handle(void *context, st_http_exchange *exchange) {
    for (size_t i = 0; i < ST_COUNT(ROUTES); i++) {
        if (!st_str_is(st_http_path(exchange), ROUTES[i].path))
            continue;
        if (strcmp(st_http_method(exchange), ROUTES[i].method) == 0)
            ROUTES[i].answer(context, exchange);
        else
            refuse_method(exchange, &ROUTES[i]);
        return;
    }
    refuse_path(exchange);
}
