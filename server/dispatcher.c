#include "server/dispatcher.h"

#include <stdlib.h>

#include "base/clock.h"
#include "scheduler/sequence_table.h"

struct st_dispatcher {
    const st_config *config;
    const st_served_model *served;
    st_worker_sender sender;
    st_sequence_table *table; /* each sequence's owner is its st_choice */
    st_worker_key *workers;
    st_tokens scratch;
};

st_dispatcher *st_dispatcher_create(const st_config *config, const st_served_model *served,
                                    st_worker_sender sender) {
    st_dispatcher *dispatcher = st_alloc(1, sizeof *dispatcher);
    dispatcher->config = config;
    dispatcher->served = served;
    dispatcher->sender = sender;
    dispatcher->table = st_sequence_table_create(config->worker_count);
    dispatcher->workers = st_alloc(config->worker_count, sizeof *dispatcher->workers);
    return dispatcher;
}

void st_dispatcher_free(st_dispatcher *dispatcher) {
    st_sequence_table_free(dispatcher->table);
    free(dispatcher->workers);
    free(dispatcher->scratch.items);
    free(dispatcher);
}

static st_worker_key key_of(const st_dispatcher *dispatcher, uint32_t worker) {
    return worker == ST_NO_WORKER ? (st_worker_key){0} : dispatcher->workers[worker];
}

static st_message message_for(st_dispatcher *dispatcher, const st_order *order) {
    st_sequence_key key = {order->id, order->attempt};
    if (order->type == ST_ORDER_CANCEL)
        return (st_message){.type = ST_MESSAGE_CANCEL, .cancel = key};
    const st_choice *choice = st_sequence_table_owner(dispatcher->table, order->id);
    return (st_message){.type = ST_MESSAGE_SUBMIT,
                        .submit = {.key = key,
                                   .hand_to = key_of(dispatcher, order->hand_to),
                                   .take_from = key_of(dispatcher, order->take_from),
                                   .record = st_choice_record(choice, &dispatcher->scratch)}};
}

static void carry_out_orders(st_dispatcher *dispatcher) {
    st_orders *orders = st_sequence_table_orders(dispatcher->table);
    for (size_t i = 0; i < orders->count; i++) {
        st_message message = message_for(dispatcher, &orders->items[i]);
        dispatcher->sender.send(dispatcher->sender.context, orders->items[i].worker, &message);
    }
    orders->count = 0;
}

bool st_dispatcher_submit(st_dispatcher *dispatcher, st_request *request, st_failure *failure) {
    st_request_open(request);
    size_t queued = st_sequence_table_queued(dispatcher->table);
    if (queued + request->choice_count > dispatcher->config->limits.queued_requests)
        return st_refuse(failure, 429, "queue_full", NULL,
                         "%zu sequences are already waiting; retry later, or raise "
                         "limits.queued_requests from %u",
                         queued, dispatcher->config->limits.queued_requests);
    double now_s = st_clock_monotonic_s();
    for (uint32_t i = 0; i < request->choice_count; i++)
        request->choices[i].sequence_id = st_sequence_table_add(
            dispatcher->table, (uint32_t)request->choices[i].prompt->tokens.count,
            request->max_tokens, &request->choices[i], now_s);
    carry_out_orders(dispatcher);
    return true;
}

void st_dispatcher_cancel(st_dispatcher *dispatcher, const st_request *request) {
    for (uint32_t i = 0; request->choices && i < request->choice_count; i++)
        st_sequence_table_cancel(dispatcher->table, request->choices[i].sequence_id);
    carry_out_orders(dispatcher);
}

static void fail(st_dispatcher *dispatcher, const st_request *request, const st_failure *failure) {
    st_dispatcher_cancel(dispatcher, request);
    request->listener.failed(request->listener.context, failure);
}

void st_dispatcher_check_time(st_dispatcher *dispatcher) {
    double timeout_s = dispatcher->config->limits.queue_timeout_s;
    double limit_s = st_clock_monotonic_s() - timeout_s;
    const st_choice *late;
    while ((late = st_sequence_table_queued_before(dispatcher->table, limit_s))) {
        st_failure failure;
        st_failure_set(&failure, 503, "queue_timeout", NULL,
                       "no worker began this request within %g s; retry, add workers, or raise "
                       "limits.queue_timeout_s",
                       timeout_s);
        fail(dispatcher, late->request, &failure);
    }
}

void st_dispatcher_fail_all(st_dispatcher *dispatcher, const st_failure *failure) {
    const st_choice *oldest;
    while ((oldest = st_sequence_table_oldest(dispatcher->table)))
        fail(dispatcher, oldest->request, failure);
}

bool st_dispatcher_has_workers(const st_dispatcher *dispatcher) {
    return st_router_has_workers(st_sequence_table_router(dispatcher->table));
}

void st_dispatcher_worker_up(st_dispatcher *dispatcher, st_worker_key worker, st_role role) {
    dispatcher->workers[worker.index] = worker;
    st_sequence_table_worker_up(dispatcher->table, worker.index, role);
    carry_out_orders(dispatcher);
}

void st_dispatcher_worker_down(st_dispatcher *dispatcher, uint32_t worker) {
    st_sequence_table_worker_down(dispatcher->table, worker, st_clock_monotonic_s());
    carry_out_orders(dispatcher);
}

void st_dispatcher_set_link(st_dispatcher *dispatcher, uint32_t from, uint32_t to, bool up) {
    st_sequence_table_set_link(dispatcher->table, from, to, up);
}

static void take_event(st_dispatcher *dispatcher, uint32_t worker, const st_event_report *event) {
    st_choice *choice =
        st_sequence_table_hear(dispatcher->table, worker, event->key.id, event->key.attempt);
    if (!choice)
        return;
    st_choice_note_event(choice, event->type, event->epoch_s);
    if (event->type == ST_EVENT_MIGRATION_END)
        st_sequence_table_migrated(dispatcher->table, event->key.id);
}

static void take_token(st_dispatcher *dispatcher, uint32_t worker, const st_token_report *token,
                       const st_token_logprob *tops) {
    st_choice *choice =
        st_sequence_table_hear(dispatcher->table, worker, token->key.id, token->key.attempt);
    if (!choice)
        return;
    if (token->finish == ST_FINISH_NOT_FINITE || token->finish == ST_FINISH_DEAD_END) {
        st_failure failure;
        st_failure_of_finish(&failure, token->finish);
        fail(dispatcher, choice->request, &failure);
        return;
    }
    if (token->prompt_position > 0) {
        st_prompt_add_score(choice->prompt, token, tops);
        return;
    }
    st_choice_add_token(choice, dispatcher->served->tokenizer, worker, token, tops);
    st_sequence_table_advance(dispatcher->table, token->key.id, choice->finish != ST_FINISH_NONE);
    carry_out_orders(dispatcher);
    st_request_listener listener = choice->request->listener;
    listener.progressed(listener.context, choice);
}

void st_dispatcher_report(st_dispatcher *dispatcher, uint32_t worker,
                          const st_report_message *report) {
    for (uint32_t i = 0; i < report->event_count; i++)
        take_event(dispatcher, worker, &report->events[i]);
    for (uint32_t i = 0, top = 0; i < report->token_count; top += report->tokens[i++].top_count)
        take_token(dispatcher, worker, &report->tokens[i],
                   report->tokens[i].top_count ? &report->tops[top] : NULL);
}
