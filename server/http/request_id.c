/* X-Request-Id: the client's own comes back and is logged, so that a request can be followed
 * through proxies. The log line holds nothing else that the client wrote but the path. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "server/http/connection.h"

enum { MAX_ID_BYTES = 200, SHOWN_PATH_BYTES = 100 };

/* The client's id, if it is fit to be repeated. */
static const char *client_id(const st_http_exchange *exchange) {
    const char *id = exchange->head_read ? st_http_header(exchange, "X-Request-Id") : NULL;
    for (size_t i = 0; id && id[i]; i++)
        if (id[i] < ' ' || id[i] > '~' || id[i] == '"' || i == MAX_ID_BYTES)
            return NULL;
    return id && id[0] ? id : NULL;
}

void st_http_set_request_id(st_http_exchange *exchange, const char *id) {
    snprintf(exchange->own_id, sizeof exchange->own_id, "%s", id);
}

void st_http_add_request_id(st_http_exchange *exchange) {
    const char *id = client_id(exchange);
    if (id || exchange->own_id[0])
        st_http_add_header(exchange, "X-Request-Id", id ? id : exchange->own_id);
}

void st_http_log_exchange(const st_http_exchange *exchange, const char *outcome) {
    const char *id = client_id(exchange);
    if (!id)
        return;
    st_str path = st_http_path(exchange);
    st_buf shown = {0};
    for (size_t i = 0; i < ST_MIN(path.length, SHOWN_PATH_BYTES); i++)
        st_buf_append(&shown, path.data[i] > ' ' && path.data[i] <= '~' ? &path.data[i] : "?", 1);
    if (exchange->own_id[0])
        st_buf_printf(&shown, " (%s)", exchange->own_id);
    if (exchange->status)
        st_buf_printf(&shown, " %d", exchange->status);
    st_log_field fields[] = {
        {"request_id", .text = exchange->own_id},
        {"client_request_id", .text = id},
        {"status", .number = exchange->status ? (double)exchange->status : NAN},
        {0}};
    st_log_fields(ST_LOG_INFO, fields, "request \"%s\": %s %s, %s after %" PRIu64 " ms", id,
                  exchange->method, st_buf_str(&shown).data, outcome,
                  uv_now(exchange->connection->server->loop) - exchange->began_ms);
    st_buf_free(&shown);
}
