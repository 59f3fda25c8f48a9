/* Ends the process, with ST_EXIT_HUNG, when work makes no progress for too long: nothing else can
 * end a kernel, a collective or a loop that hangs. It watches from a thread of its own. */
#pragma once

#include <stdbool.h>

typedef struct st_watchdog st_watchdog;

/* It starts idle. `advice` follows the cause in the log, and is borrowed. */
st_watchdog *st_watchdog_create(double deadline_s, const char *advice);
void st_watchdog_free(st_watchdog *watchdog);

/* Notes progress. If `busy`, the next call must come within the deadline. It takes no lock. */
void st_watchdog_feed(st_watchdog *watchdog, bool busy);
