/* Ctrl-C, for the commands that have something to finish first. */
#pragma once

/* From now on this signal is noted, and breaks off calls to the server, instead of ending the
 * program. */
void st_interrupt_catch(int signal_number);

/* The signal that has come, or 0. */
int st_interrupt_pending(void);
void st_interrupt_clear(void);

/* Dies of the pending signal, so that a shell's loop around the program stops too. */
void st_interrupt_resend(void);
