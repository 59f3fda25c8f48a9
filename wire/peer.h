/* What two workers say on the socket of a link, which carries blocks from a sender to a receiver.
 * Frames have one size, so that one can be read without touching the bytes of the blocks after it.
 *
 *   sender    HELLO          SEND, blocks...   REFUSE
 *   receiver         READY   GRANT             GRANT
 *
 * Grants are answered in order, which fixes the order of the transfers at both ends. */
#pragma once

#include "wire/messages.h"

enum { ST_PEER_FRAME_BYTES = 32 };

typedef enum {
    ST_PEER_HELLO,
    ST_PEER_READY,
    ST_PEER_GRANT,
    ST_PEER_SEND,
    ST_PEER_REFUSE, /* the blocks are gone, and must be recomputed */
} st_peer_message_type;

typedef struct {
    st_peer_message_type type;
    union {
        struct {
            st_worker_key sender, receiver;
            uint64_t block_bytes;
        } hello;
        struct {
            st_sequence_key key;
            uint32_t length; /* of the sequence, in tokens */
        } blocks;            /* of a grant and of its answer */
    };
} st_peer_message;

typedef struct {
    uint32_t words[ST_PEER_FRAME_BYTES / sizeof(uint32_t)];
} st_peer_frame;

st_peer_frame st_peer_encode(st_peer_message message);
bool st_peer_decode(st_peer_message *message, st_peer_frame frame, st_error *error);
