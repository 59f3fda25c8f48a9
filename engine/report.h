/* What a worker has to tell the front, gathered until it is sent as one message. */
#pragma once

#include "base/memory.h"
#include "engine/front_socket.h"

typedef struct {
    st_worker_stats stats, stats_sent;
    ST_VECTOR(st_event_report) events;
    ST_VECTOR(st_token_report) tokens;
    ST_VECTOR(st_token_logprob) tops;
    ST_VECTOR(st_block_change) changes;
    ST_VECTOR(st_handover_report) handovers;
} st_report;

/* Sends and empties the report, unless it holds no news. */
void st_report_send(st_report *report, st_front_socket *front);
void st_report_free(st_report *report);
