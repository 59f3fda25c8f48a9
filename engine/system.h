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

/* Sockets between ranks. Given a host in digits, a listener is a TCP socket on a port that the
 * kernel picks, and its address is HOST:PORT. Without one, it is an abstract Unix socket for this
 * user alone. Each returns -1 on failure, and none blocks: a connection may fail later. */
int st_system_listen(st_str host, st_buf *address, st_error *error);
int st_system_accept(int listener, st_error *error);
int st_system_connect(st_str address, st_error *error);

/* False if the socket has an error to report, such as a refusal to connect. */
bool st_system_check(int socket, st_error *error);

/* An idle connection that is cut breaks after 20 s. This has one with unsent bytes do so too, which
 * is safe only if its other end never leaves much unread. */
void st_system_expect_prompt_reader(int socket);
