/* The two ends of a migration.
 *
 *   prefill:  RUNNING -> FINISHING -> HELD -> SENDING -> RELEASED
 *   decode:                WAITING -> RECEIVING -> RUNNING
 *
 * The front's submit with `take_from` is the offer. The decode worker answers it with a grant when
 * the run's turn has come and there is room, and until then the prefill worker holds the blocks.
 * Whatever goes wrong, the decode worker recomputes them. */
#pragma once

#include "scheduler/ledger.h"

/* How many blocks a held or receiving run moves: those of every token but its last. */
uint32_t st_handoff_blocks(const st_ledger *ledger, const st_run *run);

/* The next run whose blocks should be asked for, now that it has room for them; or NULL. */
st_run *st_handoff_grant(st_ledger *ledger);

/* A grant has come, for a run of this length. True if its blocks are to be sent. */
bool st_handoff_send(st_ledger *ledger, st_run *run, st_peer_id peer, uint32_t length);

/* Every grant and every send ends here, once nothing more can touch the run's blocks. */
void st_handoff_transfer_ended(st_ledger *ledger, st_run *run, bool arrived);

/* The link to or from a peer is gone. Transfers under way must still be ended. */
void st_handoff_lose_receiver(st_ledger *ledger, st_peer_id peer);
void st_handoff_lose_sender(st_ledger *ledger, st_peer_id peer);
