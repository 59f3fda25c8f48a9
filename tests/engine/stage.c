#include "tests/engine/stage.h"

#include <criterion/criterion.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "engine/engine.h"
#include "engine/system.h"
#include "kernels/link.h"

enum { VOCABULARY = 64, TIMEOUT_S = 60 };

static const char *const FILES[][2] = {
    {"config.json",
     "{\"model_type\": \"llama\", \"architectures\": [\"LlamaForCausalLM\"], \"hidden_size\": 16,"
     "\"intermediate_size\": 16, \"num_hidden_layers\": 8, \"num_attention_heads\": 16,"
     "\"head_dim\": 128, \"vocab_size\": 64, \"max_position_embeddings\": 64}"},
    {"tokenizer.json",
     "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0, \"b\": 1}, \"merges\": []},"
     "\"decoder\": {\"type\": \"ByteLevel\"}}"},
};
static const char CONFIG[] =
    "{\"model\": \"stage\", \"dummy_weights\": true, \"cpu\": {\"threads\": 1},"
    "\"cache\": {\"block_tokens\": 16, \"blocks\": 4},"
    "\"workers\": [{\"role\": \"both\", \"devices\": [\"cpu\"]}]}";

heard front;

static char folder[] = "/tmp/stserve-stage-XXXXXX";
static int sockets[2], exit_status;
static pthread_t thread;
static st_message_reader *reader;
static st_buf address;

static void *run_worker(void *context) {
    exit_status = st_engine_run(sockets[1], 0);
    return context;
}

void stage_open(void) {
    cr_assert(mkdtemp(folder));
    char *paths[ST_COUNT(FILES)];
    for (size_t i = 0; i < ST_COUNT(FILES); i++) {
        paths[i] = st_format("%s/%s", folder, FILES[i][0]);
        FILE *file = fopen(paths[i], "w");
        ST_ASSERT(file);
        fputs(FILES[i][1], file);
        fclose(file);
    }
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    reader = st_message_reader_create();
    thread = st_system_start_thread("worker", run_worker, NULL);
    tell((st_message){ST_MESSAGE_SETUP,
                      .setup = {WORKER, st_str_from(CONFIG), st_str_from(folder), {{1}}}});
    HEAR_UNTIL(address.length > 0);
    for (size_t i = 0; i < ST_COUNT(FILES); i++) {
        unlink(paths[i]);
        free(paths[i]);
    }
    rmdir(folder);
}

int stage_close(void) {
    close(sockets[0]);
    pthread_join(thread, NULL);
    st_message_reader_free(reader);
    st_buf_free(&address);
    return exit_status;
}

void tell(st_message message) {
    st_buf frame = {0};
    st_message_encode(&frame, &message);
    peer_write(sockets[0], frame.data, frame.length);
    st_buf_free(&frame);
}

static void note_report(const st_report_message *report) {
    front.stats = report->stats;
    for (uint32_t i = 0; i < report->token_count; i++) {
        const st_token_report *token = &report->tokens[i];
        sequence *whole = &front.sequences[token->key.id];
        cr_assert(!whole->finished && token->finish != ST_FINISH_NOT_FINITE);
        whole->logprobs[whole->length] = token->logprob;
        whole->tokens[whole->length++] = token->token;
        whole->finished = token->finish != ST_FINISH_NONE;
    }
}

void hear(void) {
    st_message message;
    st_error error;
    st_read_status status = ST_READ_MORE;
    while ((status = st_message_reader_next(reader, &message, &error)) == ST_READ_MORE) {
        char bytes[4096];
        ssize_t length = read(sockets[0], bytes, sizeof bytes);
        cr_assert_gt(length, 0, "the worker ended: %s", front.failure.message);
        st_message_reader_feed(reader, bytes, (size_t)length);
    }
    cr_assert_eq(status, ST_READ_MESSAGE);
    if (message.type == ST_MESSAGE_LOADED)
        st_buf_append_str(&address, message.loaded.address);
    if (message.type == ST_MESSAGE_FAILED)
        st_error_set(&front.failure, "%.*s", ST_STR_ARGS(message.failed));
    if (message.type == ST_MESSAGE_REPORT)
        note_report(&message.report);
    if (message.type == ST_MESSAGE_LINK)
        ++*(message.link.up ? &front.links_up : &front.links_down);
    front.heartbeats += message.type == ST_MESSAGE_HEARTBEAT;
    cr_assert_lt(front.heartbeats, TIMEOUT_S * 1000 / ST_HEARTBEAT_MS, "it never came");
}

void compose(uint64_t id, uint32_t length, uint64_t seed) {
    sequence *whole = &front.sequences[id];
    *whole = (sequence){.length = length, .prompt_length = length};
    for (uint32_t i = 0; i < length; i++)
        whole->tokens[i] = (int32_t)(st_random_bits(seed, i) % VOCABULARY);
}

void submit(st_sequence_key key, st_worker_key hand_to, st_worker_key take_from) {
    const sequence *whole = &front.sequences[key.id];
    st_record record = {.tokens = whole->tokens,
                        .token_count = whole->length,
                        .prompt_count = whole->prompt_length,
                        .max_tokens = OUTPUTS,
                        .sampling = {.top_p = 1, .repetition_penalty = 1}};
    tell((st_message){ST_MESSAGE_SUBMIT, .submit = {key, hand_to, take_from, record, NOBODY}});
}

void peer_write(int socket, const void *bytes, size_t length) {
    st_error error;
    bool written =
        st_link_pass_bytes((st_link_end){socket, true, TIMEOUT_S}, (void *)bytes, length, &error);
    cr_assert(written, "%s", error.message);
}

void peer_read(int socket, void *bytes, size_t length) {
    st_error error;
    bool whole = st_link_pass_bytes((st_link_end){socket, false, TIMEOUT_S}, bytes, length, &error);
    cr_assert(whole, "%s", error.message);
}

void peer_tell(int socket, st_peer_message_type type, uint64_t id) {
    st_peer_message message = {type, .blocks = {{id, 0}, front.sequences[id].length}};
    st_peer_frame frame = st_peer_encode(message);
    peer_write(socket, &frame, sizeof frame);
}

st_peer_message_type peer_hear(int socket) {
    st_peer_frame frame;
    st_peer_message message;
    st_error error;
    peer_read(socket, &frame, sizeof frame);
    cr_assert(st_peer_decode(&message, frame, &error));
    return message.type;
}

int link_from_worker(void) {
    st_buf name = {0};
    st_error error;
    struct pollfd listener = {st_system_listen(&name, &error), POLLIN, 0};
    tell((st_message){ST_MESSAGE_CONNECT, .connect = {PEER, st_buf_str(&name)}});
    cr_assert_eq(poll(&listener, 1, TIMEOUT_S * 1000), 1);
    int socket = st_system_accept(listener.fd, &error), links_up = front.links_up;
    close(listener.fd);
    st_buf_free(&name);
    cr_assert_eq(peer_hear(socket), ST_PEER_HELLO);
    peer_tell(socket, ST_PEER_READY, 0);
    HEAR_UNTIL(front.links_up > links_up);
    return socket;
}

int link_to_worker(void) {
    st_error error;
    int socket = st_system_connect(st_buf_str(&address), &error);
    st_peer_frame hello =
        st_peer_encode((st_peer_message){ST_PEER_HELLO, .hello = {PEER, WORKER, BLOCK_BYTES}});
    peer_write(socket, &hello, sizeof hello);
    cr_assert_eq(peer_hear(socket), ST_PEER_READY);
    return socket;
}
