/* Reads the input as a frame's contents, for each protocol in wire/. Whatever is accepted must be
 * written back as the same bytes, however it was cut up on the way in. The input itself is also
 * read as a stream, which tries the framing. */
#include "tests/fuzz/fuzz.h"
#include "wire/peer.h"
#include "wire/rank_messages.h"

/* Reads a message, and writes it again. */
typedef st_read_status echo_fn(st_message_reader *reader, st_buf *out, st_error *error);

static st_read_status echo_worker(st_message_reader *reader, st_buf *out, st_error *error) {
    st_message message;
    st_read_status status = st_message_reader_next(reader, &message, error);
    if (status == ST_READ_MESSAGE)
        st_message_encode(out, &message);
    return status;
}

static st_read_status echo_peer(st_message_reader *reader, st_buf *out, st_error *error) {
    st_peer_message message;
    st_read_status status = st_peer_decode(reader, &message, error);
    if (status == ST_READ_MESSAGE)
        st_peer_encode(out, &message);
    return status;
}

static st_read_status echo_rank(st_message_reader *reader, st_buf *out, st_error *error) {
    st_rank_message message;
    st_read_status status = st_rank_message_next(reader, &message, error);
    if (status == ST_READ_MESSAGE)
        st_rank_message_encode(out, &message);
    return status;
}

static void read_stream(echo_fn *echo, st_str stream) {
    st_message_reader *reader = st_message_reader_create();
    st_buf written = {0};
    st_error error;
    st_read_status status = ST_READ_MORE;
    for (size_t at = 0, piece = 3; at < stream.length && status == ST_READ_MORE; piece *= 4) {
        size_t length = piece < stream.length - at ? piece : stream.length - at;
        st_message_reader_feed(reader, stream.data + at, length);
        at += length;
        do
            status = echo(reader, &written, &error);
        while (status == ST_READ_MESSAGE);
    }
    ST_ASSERT(written.length <= stream.length &&
              st_str_equal(st_buf_str(&written), (st_str){stream.data, written.length}));
    st_buf_free(&written);
    st_message_reader_free(reader);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static echo_fn *const ECHOES[] = {echo_worker, echo_peer, echo_rank};
    st_buf twice = {0};
    for (int i = 0; i < 2; i++) {
        st_buf_append(&twice, &(uint32_t){(uint32_t)size}, sizeof(uint32_t));
        st_buf_append(&twice, data, size);
    }
    for (size_t i = 0; i < sizeof ECHOES / sizeof *ECHOES; i++) {
        read_stream(ECHOES[i], st_buf_str(&twice));
        read_stream(ECHOES[i], (st_str){(const char *)data, size});
    }
    st_buf_free(&twice);
    return 0;
}
