/* What the worker needs of the operating system. */
#pragma once

#include <pthread.h>

#include "base/text.h"

/* A worker that cannot have a thread or a descriptor cannot run, so these two end the process. */
pthread_t st_system_start_thread(const char *name, void *(*run)(void *), void *context);
/* An eventfd that does not block. */
int st_system_wake_fd(void);

/* Sends as much as the socket takes without waiting. What a broken one cannot take is dropped. */
void st_system_flush(int socket, st_buf *unsent);

/* Closes the socket once it has taken `unsent`, or has taken none for that long. Frees `unsent`. */
void st_system_close_after(int socket, st_buf *unsent, int patience_ms);

/* Reads what is there, which may be nothing. False once the socket is closed or broken. */
bool st_system_read(int socket, void *bytes, size_t capacity, size_t *length);

/* Sockets between the workers of one user on one host. An address is the name of an abstract Unix
 * socket, which the kernel picks. Each returns -1 on failure, and none blocks. */
int st_system_listen(st_buf *address, st_error *error);
int st_system_accept(int listener, st_error *error);
int st_system_connect(st_str address, st_error *error);
