#include "wire/peer.h"

enum { MAGIC = 0x31767473 }; /* "stv1" */

st_peer_frame st_peer_encode(st_peer_message message) {
    if (message.type == ST_PEER_HELLO) {
        st_worker_key sender = message.hello.sender, receiver = message.hello.receiver;
        uint64_t bytes = message.hello.block_bytes;
        return (st_peer_frame){{MAGIC, message.type, sender.index, sender.incarnation,
                                receiver.index, receiver.incarnation, (uint32_t)bytes,
                                (uint32_t)(bytes >> 32)}};
    }
    st_sequence_key key = message.blocks.key;
    return (st_peer_frame){{MAGIC, message.type, (uint32_t)key.id, (uint32_t)(key.id >> 32),
                            key.attempt, message.blocks.length}};
}

bool st_peer_decode(st_peer_message *message, st_peer_frame frame, st_error *error) {
    const uint32_t *words = frame.words;
    if (words[0] != MAGIC || words[1] > ST_PEER_REFUSE)
        return st_fail(error, "its message is malformed; run one version of stserve throughout");
    *message = (st_peer_message){.type = words[1]};
    if (message->type == ST_PEER_HELLO) {
        message->hello.sender = (st_worker_key){words[2], words[3]};
        message->hello.receiver = (st_worker_key){words[4], words[5]};
        message->hello.block_bytes = words[6] | (uint64_t)words[7] << 32;
    } else {
        message->blocks.key = (st_sequence_key){words[2] | (uint64_t)words[3] << 32, words[4]};
        message->blocks.length = words[5];
    }
    return true;
}
