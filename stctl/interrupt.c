#include "stctl/interrupt.h"

#include <signal.h>
#include <stddef.h>

static volatile sig_atomic_t pending;

static void note(int signal_number) {
    pending = signal_number;
}

/* Without SA_RESTART, so that a read or a write that waits is broken off. */
void st_interrupt_catch(int signal_number) {
    sigaction(signal_number, &(struct sigaction){.sa_handler = note}, NULL);
}

int st_interrupt_pending(void) {
    return pending;
}

void st_interrupt_clear(void) {
    pending = 0;
}

void st_interrupt_resend(void) {
    if (!pending)
        return;
    signal(pending, SIG_DFL);
    raise(pending);
}
