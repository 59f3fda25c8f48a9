/* One real worker on a thread, with the test playing its front and its peer. The model has dummy
 * weights, and blocks so large that a socket cannot hold one: a transfer stalls until it is read.
 */
#pragma once

#include "wire/peer.h"

enum { BLOCK_TOKENS = 16, POOL_BLOCKS = 4, BLOCK_BYTES = 1 << 20, OUTPUTS = 6, MAX_ID = 8 };

static const st_worker_key WORKER = {0, 1}, PEER = {1, 1}, NOBODY = {0, 0};

typedef struct {
    int32_t tokens[BLOCK_TOKENS * POOL_BLOCKS];
    float logprobs[BLOCK_TOKENS * POOL_BLOCKS];
    uint32_t length, prompt_length;
    bool finished;
} sequence;

/* What the worker has reported so far. */
typedef struct {
    st_worker_stats stats;
    sequence sequences[MAX_ID];
    int links_up, links_down, heartbeats;
    st_error failure;
} heard;

extern heard front;

void stage_open(void);
/* Hangs up, and returns the worker's exit status. */
int stage_close(void);

void tell(st_message message);
/* Reads one message into `front`. */
void hear(void);

#define HEAR_UNTIL(condition)                                                                      \
    while (!(condition))                                                                           \
    hear()

/* Makes up sequence `id`'s prompt. Equal seeds give equal prompts. */
void compose(uint64_t id, uint32_t length, uint64_t seed);
void submit(st_sequence_key key, st_worker_key hand_to, st_worker_key take_from);

/* Each returns the peer's socket of an open link. */
int link_from_worker(void);
int link_to_worker(void);

void peer_write(int socket, const void *bytes, size_t length);
void peer_read(int socket, void *bytes, size_t length);
void peer_tell(int socket, st_peer_message_type type, uint64_t id);
st_peer_message_type peer_hear(int socket);
