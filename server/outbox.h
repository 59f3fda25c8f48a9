/* The bytes waiting to go out on one socket. They are gathered, then sent with a single write; only
 * what the kernel will not take is left to libuv. */
#pragma once

#include <uv.h>

#include "base/text.h"

typedef struct {
    uv_stream_t *stream;
    /* Optional: a write that had to wait has ended. Not called once the stream is closing. */
    void (*resumed)(uv_stream_t *stream, bool ok);
    st_buf pending; /* append here, then flush */
    st_buf blocked; /* what libuv is writing */
    uv_write_t write;
} st_outbox;

/* Sends what is pending, now or when the socket has room. False if the socket is broken. */
bool st_outbox_flush(st_outbox *outbox);

bool st_outbox_is_blocked(const st_outbox *outbox);
size_t st_outbox_bytes(const st_outbox *outbox);

/* Only after the stream has closed. */
void st_outbox_free(st_outbox *outbox);
