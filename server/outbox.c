#include "server/outbox.h"

enum { KEPT_CAPACITY_BYTES = 16 << 10 };

bool st_outbox_is_blocked(const st_outbox *outbox) {
    return outbox->blocked.length > 0;
}

size_t st_outbox_bytes(const st_outbox *outbox) {
    return outbox->pending.length + outbox->blocked.length;
}

static void on_written(uv_write_t *write, int status) {
    st_outbox *outbox = write->data;
    st_buf_free(&outbox->blocked);
    if (uv_is_closing((uv_handle_t *)outbox->stream))
        return;
    bool ok = status == 0 && st_outbox_flush(outbox);
    if (outbox->resumed)
        outbox->resumed(outbox->stream, ok);
}

static bool write_later(st_outbox *outbox, size_t sent) {
    uv_buf_t rest = {.base = outbox->pending.data + sent, .len = outbox->pending.length - sent};
    outbox->write.data = outbox;
    if (uv_write(&outbox->write, outbox->stream, &rest, 1, on_written) != 0)
        return false;
    outbox->blocked = outbox->pending;
    outbox->pending = (st_buf){0};
    return true;
}

bool st_outbox_flush(st_outbox *outbox) {
    if (st_outbox_is_blocked(outbox) || outbox->pending.length == 0)
        return true;
    uv_buf_t all = {.base = outbox->pending.data, .len = outbox->pending.length};
    int result = uv_try_write(outbox->stream, &all, 1);
    if (result < 0 && result != UV_EAGAIN)
        return false;
    size_t sent = result < 0 ? 0 : (size_t)result;
    if (sent < all.len)
        return write_later(outbox, sent);
    if (outbox->pending.capacity > KEPT_CAPACITY_BYTES)
        st_buf_free(&outbox->pending);
    else
        st_buf_clear(&outbox->pending);
    return true;
}

void st_outbox_free(st_outbox *outbox) {
    st_buf_free(&outbox->pending);
    st_buf_free(&outbox->blocked);
}
