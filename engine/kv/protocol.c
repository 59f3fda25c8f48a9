#include "engine/kv/protocol.h"

#include "base/clock.h"

static void say(st_kv_protocol *protocol, st_peer_message message) {
    st_peer_encode(&protocol->unsent, &message);
}

void st_kv_protocol_hint(st_kv_protocol *protocol, st_prefetch_hint hint) {
    say(protocol, (st_peer_message){ST_PEER_PREFETCH_HINT,
                                    .blocks = {.hashes = hint.hashes, .hash_count = hint.count}});
}

void st_kv_protocol_grant(st_kv_protocol *protocol, st_transfer *transfer) {
    st_grant grant = transfer->grant;
    st_peer_blocks blocks = {grant.hashes, grant.hash_count, {0},
                             grant.first,  grant.length,     grant.prefetches};
    if (transfer->kind == ST_TRANSFER_MIGRATE) {
        st_sequence_state *state = st_sequence_state_of(transfer->seq);
        blocks.key = st_sequence_key_of(transfer->seq);
        st_sequence_state_reach(state, ST_EVENT_MIGRATION_BEGIN, st_clock_epoch_s(),
                                protocol->context->report);
    }
    st_transfer_queue_push(&protocol->granted, transfer);
    say(protocol, (st_peer_message){ST_PEER_GRANT, .blocks = blocks});
}

static void count_arrival(st_kv_protocol_context *context, const st_transfer *transfer) {
    st_worker_stats *stats = &context->report->stats;
    uint32_t pages = transfer->answer.pages;
    uint32_t blocks = ST_CEIL_DIV(pages, context->scheduler->manager->lanes);
    if (transfer->kind == ST_TRANSFER_FETCH) {
        stats->fetched_blocks += blocks;
        return;
    }
    stats->migrated_blocks += blocks;
    stats->migrated_bytes += pages * context->page_bytes;
    if (transfer->kind == ST_TRANSFER_MIGRATE && pages == transfer->count) {
        stats->migrated_sequences++;
        st_sequence_state_reach(st_sequence_state_of(transfer->seq), ST_EVENT_MIGRATION_END,
                                st_clock_epoch_s(), context->report);
    }
}

static void end_arrived(st_kv_protocol *protocol, st_transfer *transfer) {
    if (transfer->kind != ST_TRANSFER_SEND)
        count_arrival(protocol->context, transfer);
    st_transfer_end(protocol->context->scheduler->queues, transfer, transfer->answer.pages);
}

static void move(st_kv_protocol *protocol, st_transfer *transfer) {
    if (!protocol->moving.first)
        protocol->moving_since_s = st_clock_monotonic_s();
    st_transfer_queue_push(&protocol->moving, transfer);
    st_kv_channel_push(protocol->channel, transfer->kind == ST_TRANSFER_SEND, transfer->pages,
                       transfer->group_pages);
}

static st_hearing hear_hint(st_kv_protocol *protocol, const st_peer_blocks *hinted) {
    st_prefetch_hint hint = {protocol->peer, hinted->hashes, hinted->hash_count};
    st_transfer *prefetch = st_handoff_consider(protocol->context->scheduler->queues, hint);
    if (prefetch)
        st_kv_protocol_grant(protocol, prefetch);
    return ST_HEARD;
}

static st_hearing hear_grant(st_kv_protocol *protocol, const st_peer_blocks *wanted) {
    st_scheduler *scheduler = protocol->context->scheduler;
    st_grant grant = {wanted->hashes, wanted->hash_count, wanted->first, wanted->length,
                      wanted->prefetches};
    if (!st_handoff_can_answer(scheduler->queues, &grant))
        return ST_HEARD_TOO_SOON;
    st_worker_sequence *held =
        grant.length > 0 ? st_scheduler_find(scheduler, wanted->key.id, wanted->key.attempt) : NULL;
    st_transfer *send = st_handoff_answer(scheduler->queues, protocol->peer, &grant, held);
    say(protocol,
        (st_peer_message){ST_PEER_ANSWER, .answer = {send->answer.blocks, send->answer.pages}});
    if (send->count == 0)
        end_arrived(protocol, send);
    else if (protocol->dials)
        move(protocol, send);
    else
        st_transfer_queue_push(&protocol->answered, send);
    return ST_HEARD;
}

static st_hearing hear_answer(st_kv_protocol *protocol, st_answer answer) {
    if (!protocol->granted.first || !st_transfer_take_answer(protocol->context->scheduler->queues,
                                                             protocol->granted.first, answer))
        return ST_HEARD_OUT_OF_TURN;
    st_transfer *transfer = st_transfer_queue_pop(&protocol->granted);
    if (answer.pages == 0) {
        end_arrived(protocol, transfer);
        return ST_HEARD;
    }
    if (protocol->dials)
        say(protocol, (st_peer_message){.type = ST_PEER_PROCEED});
    move(protocol, transfer);
    return ST_HEARD;
}

st_hearing st_kv_protocol_hear(st_kv_protocol *protocol, const st_peer_message *message) {
    switch (message->type) {
    case ST_PEER_PREFETCH_HINT:
        return hear_hint(protocol, &message->blocks);
    case ST_PEER_GRANT:
        return hear_grant(protocol, &message->blocks);
    case ST_PEER_ANSWER:
        return hear_answer(protocol, (st_answer){message->answer.blocks, message->answer.pages});
    case ST_PEER_PROCEED:
        if (!protocol->answered.first)
            return ST_HEARD_OUT_OF_TURN;
        move(protocol, st_transfer_queue_pop(&protocol->answered));
        return ST_HEARD;
    default:
        return ST_HEARD_OUT_OF_TURN;
    }
}

bool st_kv_protocol_is_expecting(const st_kv_protocol *protocol) {
    return protocol->granted.first || protocol->answered.first;
}

void st_kv_protocol_advance(st_kv_protocol *protocol, uint64_t ended) {
    for (; protocol->ended < ended; protocol->ended++) {
        st_transfer *transfer = st_transfer_queue_pop(&protocol->moving);
        double now_s = st_clock_monotonic_s();
        if (transfer->kind != ST_TRANSFER_SEND)
            st_transfer_rate_observe(&protocol->context->received, transfer->answer.pages,
                                     protocol->moving_since_s, now_s);
        protocol->moving_since_s = now_s;
        end_arrived(protocol, transfer);
    }
}

static void fail_all(st_queues *queues, st_transfer_queue *queue) {
    for (st_transfer *transfer; (transfer = st_transfer_queue_pop(queue));)
        st_transfer_end(queues, transfer, 0);
}

void st_kv_protocol_give_up(st_kv_protocol *protocol, bool channel_closed) {
    fail_all(protocol->context->scheduler->queues, &protocol->granted);
    fail_all(protocol->context->scheduler->queues, &protocol->answered);
    if (channel_closed)
        fail_all(protocol->context->scheduler->queues, &protocol->moving);
}
