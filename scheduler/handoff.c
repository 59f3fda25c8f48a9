#include "scheduler/handoff.h"

#include <stddef.h>

#include "base/error.h"

uint32_t st_handoff_blocks(const st_ledger *ledger, const st_run *run) {
    return st_ledger_blocks_for(ledger, run->length - 1);
}

st_run *st_handoff_grant(st_ledger *ledger) {
    st_run *run = ledger->runs[ST_RUN_WAITING].first;
    return run && run->take_from && st_ledger_admit(ledger, ST_RUN_RECEIVING) ? run : NULL;
}

bool st_handoff_send(st_ledger *ledger, st_run *run, st_peer_id peer, uint32_t length) {
    if (run->state != ST_RUN_HELD || run->hand_to != peer)
        return false;
    if (run->length != length) {
        st_ledger_end(ledger, run);
        return false;
    }
    st_ledger_move(ledger, run, ST_RUN_SENDING);
    return true;
}

void st_handoff_transfer_ended(st_ledger *ledger, st_run *run, bool arrived) {
    ST_ASSERT(run->state == ST_RUN_SENDING || run->state == ST_RUN_RECEIVING);
    if (run->state == ST_RUN_SENDING || run->cancelled) {
        st_ledger_end(ledger, run);
        return;
    }
    run->take_from = 0;
    run->cached = arrived ? run->length - 1 : 0;
    st_ledger_move(ledger, run, ST_RUN_RUNNING);
}

void st_handoff_lose_receiver(st_ledger *ledger, st_peer_id peer) {
    for (int state = ST_RUN_WAITING; state <= ST_RUN_HELD; state++) {
        for (st_run *run = ledger->runs[state].first, *next = NULL; run; run = next) {
            next = run->next;
            if (run->hand_to != peer)
                continue;
            run->hand_to = 0;
            if (state == ST_RUN_HELD)
                st_ledger_end(ledger, run);
        }
    }
}

void st_handoff_lose_sender(st_ledger *ledger, st_peer_id peer) {
    for (st_run *run = ledger->runs[ST_RUN_WAITING].first; run; run = run->next)
        if (run->take_from == peer)
            run->take_from = 0;
}
