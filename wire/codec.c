#include "wire/codec.h"

#include <stdlib.h>

void st_frame_encode(st_buf *out, st_code_fn *code, void *message) {
    codec c = {.out = out};
    size_t start = out->length;
    uint32_t length = 0;
    CODE(&c, length);
    code(&c, message);
    length = (uint32_t)(out->length - start - sizeof length);
    memcpy(out->data + start, &length, sizeof length);
    st_buf_commit(out, 0);
}

st_message_reader *st_message_reader_create(void) {
    return st_alloc(1, sizeof(st_message_reader));
}

void st_message_reader_free(st_message_reader *reader) {
    if (!reader)
        return;
    st_buf_free(&reader->bytes);
    for (size_t i = 0; i < MAX_ARRAYS; i++)
        free(reader->arrays[i].items);
    free(reader);
}

void st_message_reader_feed(st_message_reader *reader, const void *bytes, size_t length) {
    if (reader->consumed)
        st_buf_consume(&reader->bytes, reader->consumed);
    reader->consumed = 0;
    st_buf_append(&reader->bytes, bytes, length);
}

st_read_status st_frame_decode(st_message_reader *reader, st_code_fn *code, void *message,
                               st_error *error) {
    uint32_t length = 0;
    size_t available = reader->bytes.length - reader->consumed;
    if (available < sizeof length)
        return ST_READ_MORE;
    const char *frame = reader->bytes.data + reader->consumed;
    memcpy(&length, frame, sizeof length);
    if (length > ST_MAX_FRAME_BYTES) {
        st_error_set(error, "a frame claims %u bytes, and the limit is %d", length,
                     ST_MAX_FRAME_BYTES);
        return ST_READ_ERROR;
    }
    if (available - sizeof length < length)
        return ST_READ_MORE;
    codec c = {.next = frame + sizeof length, .left = length, .arrays = reader->arrays};
    code(&c, message);
    if (c.malformed || c.left > 0) {
        st_error_set(error,
                     "a frame of %u bytes is malformed; run one version of stserve throughout",
                     length);
        return ST_READ_ERROR;
    }
    reader->consumed += sizeof length + length;
    return ST_READ_MESSAGE;
}
