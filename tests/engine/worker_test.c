#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <string.h>
#include <unistd.h>

#include "tests/engine/stage.h"

/* Two sequences of this prompt length cannot share the pool. */
enum { PROMPT = 40, PROMPT_BLOCKS = 3, ALONE = 0, SEED = 5 };

static char blocks[PROMPT_BLOCKS * BLOCK_BYTES], other_blocks[sizeof blocks];
static int expected_status;

static st_sequence_key key(uint64_t id) {
    return (st_sequence_key){id, 0};
}

static void start(void) {
    cr_redirect_stderr();
    stage_open();
    compose(ALONE, PROMPT, SEED);
    submit(key(ALONE), NOBODY, NOBODY);
    HEAR_UNTIL(front.sequences[ALONE].finished);
}

static void end(void) {
    cr_expect_eq(stage_close(), expected_status);
}

TestSuite(worker, .init = start, .fini = end);

static void expect_as_alone(uint64_t id) {
    const sequence *got = &front.sequences[id], *alone = &front.sequences[ALONE];
    HEAR_UNTIL(got->finished && front.stats.blocks_used == 0);
    cr_assert_eq(got->length, PROMPT + OUTPUTS);
    for (uint32_t i = PROMPT + 1; i < got->length; i++)
        cr_expect(got->tokens[i] == alone->tokens[i] && got->logprobs[i] == alone->logprobs[i]);
}

static void prefill_and_hold(uint64_t id, uint64_t seed) {
    compose(id, PROMPT, seed);
    submit(key(id), PEER, NOBODY);
    HEAR_UNTIL(front.sequences[id].length > PROMPT);
}

/* Submits the reference sequence as if the peer had prefilled it. */
static void offer(uint64_t id) {
    compose(id, PROMPT, SEED);
    front.sequences[id].tokens[front.sequences[id].length++] =
        front.sequences[ALONE].tokens[PROMPT];
    submit(key(id), NOBODY, PEER);
}

/* Submits the reference sequence, and sees that it has to wait. */
static void expect_no_room_for(uint64_t id) {
    compose(id, PROMPT, SEED);
    submit(key(id), NOBODY, NOBODY);
    HEAR_UNTIL(front.stats.waiting == 1 || front.sequences[id].finished);
    cr_assert_eq(front.sequences[id].length, PROMPT);
    cr_assert_eq(front.stats.blocks_used, PROMPT_BLOCKS);
}

static void take_blocks(int socket, uint64_t id, char *into) {
    peer_tell(socket, ST_PEER_GRANT, id);
    cr_assert_eq(peer_hear(socket), ST_PEER_SEND);
    peer_read(socket, into, sizeof blocks);
}

Test(worker, blocks_that_it_sent_continue_the_sequence_when_it_gets_them_back) {
    int from_worker = link_from_worker(), to_worker = link_to_worker();
    prefill_and_hold(1, SEED);
    take_blocks(from_worker, 1, blocks);
    prefill_and_hold(2, SEED + 1);
    take_blocks(from_worker, 2, other_blocks);

    const char *payloads[] = {blocks, other_blocks};
    for (uint64_t id = 3; id < 5; id++) {
        offer(id);
        cr_assert_eq(peer_hear(to_worker), ST_PEER_GRANT);
        peer_tell(to_worker, ST_PEER_SEND, id);
        peer_write(to_worker, payloads[id - 3], sizeof blocks);
        HEAR_UNTIL(front.sequences[id].finished);
    }
    expect_as_alone(3);
    cr_expect_neq(front.sequences[4].logprobs[PROMPT + 1],
                  front.sequences[ALONE].logprobs[PROMPT + 1], "it must not have recomputed");
    cr_expect_eq(front.stats.migrated_bytes, 2 * sizeof blocks);
}

Test(worker, after_a_cancel_in_mid_transfer_no_late_write_reaches_the_next_owner) {
    int socket = link_to_worker();
    memset(blocks, 0xFF, sizeof blocks);
    offer(1);
    cr_assert_eq(peer_hear(socket), ST_PEER_GRANT);
    peer_tell(socket, ST_PEER_SEND, 1);
    peer_write(socket, blocks, BLOCK_BYTES);
    tell((st_message){ST_MESSAGE_CANCEL, .cancel = key(1)});
    expect_no_room_for(2);
    peer_write(socket, blocks, sizeof blocks - BLOCK_BYTES);
    expect_as_alone(2);
    cr_expect_eq(front.sequences[1].length, PROMPT + 1);
}

Test(worker, a_slow_transfer_pins_its_source_through_a_cancel_and_stalls_no_step) {
    int socket = link_from_worker();
    prefill_and_hold(1, SEED + 1);
    peer_tell(socket, ST_PEER_GRANT, 1);
    cr_assert_eq(peer_hear(socket), ST_PEER_SEND);
    tell((st_message){ST_MESSAGE_CANCEL, .cancel = key(1)});
    compose(2, 4, SEED);
    submit(key(2), NOBODY, NOBODY);
    HEAR_UNTIL(front.sequences[2].finished);
    expect_no_room_for(3);
    peer_read(socket, blocks, sizeof blocks);
    expect_as_alone(3);
}

Test(worker, grants_only_when_it_has_room_and_recomputes_what_is_refused) {
    int socket = link_to_worker();
    offer(1);
    offer(2);
    HEAR_UNTIL(front.stats.running == 1 && front.stats.waiting == 1);
    for (uint64_t id = 1; id <= 2; id++) {
        cr_assert_eq(peer_hear(socket), ST_PEER_GRANT);
        peer_tell(socket, ST_PEER_REFUSE, id);
    }
    expect_as_alone(2);
    expect_as_alone(1);
    cr_expect_eq(front.stats.migrated_sequences, 0);
}

Test(worker, recomputes_when_the_sender_dies_in_mid_transfer) {
    int socket = link_to_worker();
    memset(blocks, 0xFF, sizeof blocks);
    offer(1);
    offer(2);
    cr_assert_eq(peer_hear(socket), ST_PEER_GRANT);
    peer_tell(socket, ST_PEER_SEND, 1);
    peer_write(socket, blocks, sizeof blocks - 1);
    close(socket);
    expect_as_alone(2);
    expect_as_alone(1);
}

Test(worker, recomputes_when_the_front_gives_up_on_a_frozen_sender) {
    int socket = link_to_worker();
    offer(1);
    cr_assert_eq(peer_hear(socket), ST_PEER_GRANT);
    tell((st_message){ST_MESSAGE_LINK, .link = {PEER, false}});
    expect_as_alone(1);
}

Test(worker, without_a_link_it_holds_nothing_and_waits_for_nothing) {
    prefill_and_hold(1, SEED);
    cr_expect_eq(front.stats.blocks_used, 0);
    submit(key(1), NOBODY, PEER);
    expect_as_alone(1);
}

Test(worker, refuses_a_grant_for_blocks_that_were_cancelled) {
    int socket = link_from_worker();
    prefill_and_hold(1, SEED);
    tell((st_message){ST_MESSAGE_CANCEL, .cancel = key(1)});
    HEAR_UNTIL(front.stats.blocks_used == 0);
    peer_tell(socket, ST_PEER_GRANT, 1);
    cr_expect_eq(peer_hear(socket), ST_PEER_REFUSE);
}

Test(worker, a_lost_link_frees_held_blocks_is_reported_and_can_be_opened_again) {
    int socket = link_from_worker();
    prefill_and_hold(1, SEED);
    cr_expect_eq(front.stats.blocks_used, PROMPT_BLOCKS);
    close(socket);
    HEAR_UNTIL(front.links_down == 1 && front.stats.blocks_used == 0);
    socket = link_from_worker();
    prefill_and_hold(2, SEED);
    take_blocks(socket, 2, blocks);
}

Test(worker, a_later_attempt_replaces_an_earlier_one_and_outlives_its_cancel) {
    link_from_worker();
    prefill_and_hold(1, SEED);
    submit((st_sequence_key){1, 1}, NOBODY, NOBODY);
    tell((st_message){ST_MESSAGE_CANCEL, .cancel = key(1)});
    expect_as_alone(1);
}

Test(worker, ends_cleanly_when_the_front_hangs_up_in_mid_transfer) {
    int socket = link_from_worker();
    prefill_and_hold(1, SEED);
    peer_tell(socket, ST_PEER_GRANT, 1);
    cr_assert_eq(peer_hear(socket), ST_PEER_SEND);
    expect_no_room_for(2);
}

Test(worker, says_why_it_ends_when_sent_a_token_that_the_model_lacks) {
    compose(1, PROMPT, SEED);
    front.sequences[1].tokens[7] = -1;
    submit(key(1), NOBODY, NOBODY);
    HEAR_UNTIL(front.failure.message[0]);
    cr_expect(strstr(front.failure.message, "a token that the model does not have"));
    expected_status = 1;
}
