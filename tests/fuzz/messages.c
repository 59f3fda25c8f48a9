/* Reads the input as a frame's contents, for each protocol in wire/. Whatever is accepted must be
 * written back as the same bytes, however it was cut up on the way in. The input itself is also
 * read as a stream, which tries the framing, and as all else that comes from the network: either
 * end's half of a handshake, and an address. */
#include "base/address.h"
#include "base/memory.h"
#include "tests/fuzz/fuzz.h"
#include "wire/join.h"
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

static st_read_status echo_join(st_message_reader *reader, st_buf *out, st_error *error) {
    st_join_message message;
    st_read_status status = st_join_decode(reader, &message, error);
    if (status == ST_READ_MESSAGE)
        st_join_encode(out, &message);
    return status;
}

/* No input can know this end's nonce, so none may be trusted. */
static void shake_hands(bool dials, st_str stream) {
    st_handshake handshake;
    st_buf sent = {0};
    st_error error;
    st_handshake_begin(&handshake, &(st_secret){0}, dials, &sent);
    bool sound = true;
    for (size_t at = 0, piece = 3; at < stream.length && sound; piece *= 4) {
        size_t length = ST_MIN(ST_MIN(piece, stream.length - at), st_handshake_wanted(&handshake));
        sound = st_handshake_feed(&handshake, stream.data + at, length, &sent, &error);
        ST_ASSERT(!sound || st_handshake_wanted(&handshake) > 0);
        at += length;
    }
    ST_ASSERT(sent.length <= sizeof handshake.other);
    st_buf_free(&sent);
}

static void read_address(st_str text) {
    st_endpoint endpoint;
    st_address address;
    st_error error;
    if (st_endpoint_parse(text, &endpoint, &error) &&
        st_address_parse(endpoint.host, endpoint.port, &address))
        ST_ASSERT(st_address_port(&address) == endpoint.port);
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
    static echo_fn *const ECHOES[] = {echo_worker, echo_peer, echo_rank, echo_join};
    st_buf twice = {0};
    for (int i = 0; i < 2; i++) {
        st_buf_append(&twice, &(uint32_t){(uint32_t)size}, sizeof(uint32_t));
        st_buf_append(&twice, data, size);
    }
    for (size_t i = 0; i < sizeof ECHOES / sizeof *ECHOES; i++) {
        read_stream(ECHOES[i], st_buf_str(&twice));
        read_stream(ECHOES[i], (st_str){(const char *)data, size});
    }
    shake_hands(true, (st_str){(const char *)data, size});
    shake_hands(false, (st_str){(const char *)data, size});
    read_address((st_str){(const char *)data, size});
    st_buf_free(&twice);
    return 0;
}
