#include "engine/watchdog.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "engine/system.h"
#include "wire/messages.h"

enum { TICK_MS = 250, IDLE = -1 };

struct st_watchdog {
    double deadline_s;
    const char *advice;
    int stop_fd;
    pthread_t thread;
    /* Counted, not read from a clock, so that a pause of the whole machine is not blamed. */
    atomic_int ticks;
};

static void *watch(void *context) {
    st_watchdog *watchdog = context;
    struct pollfd stop = {.fd = watchdog->stop_fd, .events = POLLIN};
    while (poll(&stop, 1, TICK_MS) <= 0) {
        int ticks = atomic_load(&watchdog->ticks);
        if (ticks == IDLE || !atomic_compare_exchange_strong(&watchdog->ticks, &ticks, ticks + 1) ||
            ticks * (TICK_MS / 1e3) < watchdog->deadline_s)
            continue;
        st_log(ST_LOG_ERROR, "its work has made no progress for %g s, so the worker exits; %s",
               watchdog->deadline_s, watchdog->advice);
        _exit(ST_EXIT_HUNG);
    }
    return NULL;
}

st_watchdog *st_watchdog_create(double deadline_s, const char *advice) {
    st_watchdog *watchdog = st_alloc(1, sizeof *watchdog);
    watchdog->deadline_s = deadline_s;
    watchdog->advice = advice;
    watchdog->stop_fd = st_system_wake_fd();
    atomic_init(&watchdog->ticks, IDLE);
    watchdog->thread = st_system_start_thread("watchdog", watch, watchdog);
    return watchdog;
}

void st_watchdog_free(st_watchdog *watchdog) {
    eventfd_write(watchdog->stop_fd, 1);
    pthread_join(watchdog->thread, NULL);
    close(watchdog->stop_fd);
    free(watchdog);
}

void st_watchdog_feed(st_watchdog *watchdog, bool busy) {
    atomic_store(&watchdog->ticks, busy ? 0 : IDLE);
}
