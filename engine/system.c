#include "engine/system.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/address.h"
#include "base/log.h"

/* An abstract name follows a NUL. */
enum { NAME_OFFSET = offsetof(struct sockaddr_un, sun_path) + 1 };
enum { PROBE_S = 5, PROBES = 3, CUT_MS = (1 + PROBES) * PROBE_S * 1000 };

pthread_t st_system_start_thread(const char *name, void *(*run)(void *), void *context) {
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run, context);
    if (failure) {
        st_log(ST_LOG_ERROR, "cannot start the %s thread: %s; raise the limit on processes", name,
               strerror(failure));
        _exit(1);
    }
    pthread_setname_np(thread, name);
    return thread;
}

int st_system_wake_fd(void) {
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0) {
        st_log(ST_LOG_ERROR, "cannot open an eventfd: %s; raise the limit on open files",
               strerror(errno));
        _exit(1);
    }
    return fd;
}

static bool should_retry(void) {
    return errno == EAGAIN || errno == EINTR;
}

void st_system_flush(int socket, st_buf *unsent) {
    if (unsent->length == 0)
        return;
    ssize_t sent = send(socket, unsent->data, unsent->length, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0)
        st_buf_consume(unsent, (size_t)sent);
    else if (!should_retry())
        st_buf_clear(unsent);
}

void st_system_close_after(int socket, st_buf *unsent, int patience_ms) {
    struct pollfd watch = {.fd = socket, .events = POLLOUT};
    while (unsent->length > 0 && poll(&watch, 1, patience_ms) > 0)
        st_system_flush(socket, unsent);
    close(socket);
    st_buf_free(unsent);
}

bool st_system_read(int socket, void *bytes, size_t capacity, size_t *length) {
    ssize_t got = recv(socket, bytes, capacity, MSG_DONTWAIT);
    *length = got > 0 ? (size_t)got : 0;
    return got > 0 || (got < 0 && should_retry());
}

static int open_socket(int family) {
    return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

static int give_up(int fd, const char *action, st_error *error) {
    st_error_set(error, "cannot %s: %s", action, strerror(errno));
    if (fd >= 0)
        close(fd);
    return -1;
}

/* An abstract socket has no permissions, so each end asks who the other is. */
static int if_same_user(int fd, st_error *error) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        return give_up(fd, "identify a peer", error);
    if (peer.uid == geteuid())
        return fd;
    st_error_set(error, "process %d belongs to another user, and is refused as a peer", peer.pid);
    close(fd);
    return -1;
}

static void set_option(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

static int tuned(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, true);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, true);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_S);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
    return fd;
}

void st_system_expect_prompt_reader(int socket) {
    set_option(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, CUT_MS);
}

static int listen_on_host(st_str host, st_buf *address, st_error *error) {
    char *digits = st_str_copy(host);
    st_address name;
    bool parsed = st_address_parse(digits, 0, &name);
    free(digits);
    if (!parsed) {
        st_error_set(error, "cannot listen for peers on \"%.*s\"", ST_STR_ARGS(host));
        return -1;
    }
    socklen_t length = st_address_length(&name);
    int fd = open_socket(name.any.sa_family);
    if (fd < 0 || bind(fd, &name.any, length) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &name.any, &length) != 0)
        return give_up(fd, "listen for peers", error);
    st_buf_puts(address, st_address_with_port(&name).text);
    return fd;
}

int st_system_listen(st_str host, st_buf *address, st_error *error) {
    if (host.length > 0)
        return listen_on_host(host, address, error);
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = sizeof name;
    int fd = open_socket(AF_UNIX);
    if (fd < 0 || bind(fd, (struct sockaddr *)&name, sizeof name.sun_family) != 0 ||
        listen(fd, SOMAXCONN) != 0 || getsockname(fd, (struct sockaddr *)&name, &length) != 0)
        return give_up(fd, "listen for peers", error);
    st_buf_append(address, name.sun_path + 1, length - NAME_OFFSET);
    return fd;
}

int st_system_accept(int listener, st_error *error) {
    st_address caller = {.v6 = {0}};
    socklen_t length = sizeof caller;
    int fd = accept4(listener, &caller.any, &length, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0)
        return give_up(fd, "accept a peer", error);
    return caller.any.sa_family == AF_UNIX ? if_same_user(fd, error) : tuned(fd);
}

static int connect_to_host(const st_address *name, st_error *error) {
    int fd = open_socket(name->any.sa_family);
    if (fd < 0 || (connect(fd, &name->any, st_address_length(name)) != 0 && errno != EINPROGRESS))
        return give_up(fd, "connect", error);
    return tuned(fd);
}

int st_system_connect(st_str address, st_error *error) {
    st_endpoint endpoint;
    st_address remote;
    if (st_endpoint_parse(address, &endpoint, error) &&
        st_address_parse(endpoint.host, endpoint.port, &remote))
        return connect_to_host(&remote, error);
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    if (address.length == 0 || address.length > sizeof name - NAME_OFFSET) {
        st_error_set(error, "its address of %zu bytes is not a socket's name", address.length);
        return -1;
    }
    memcpy(name.sun_path + 1, address.data, address.length);
    int fd = open_socket(AF_UNIX);
    if (fd < 0 || connect(fd, (struct sockaddr *)&name, NAME_OFFSET + address.length) != 0)
        return give_up(fd, "connect", error);
    return if_same_user(fd, error);
}

bool st_system_check(int socket, st_error *error) {
    int failure = 0;
    socklen_t length = sizeof failure;
    getsockopt(socket, SOL_SOCKET, SO_ERROR, &failure, &length);
    return failure == 0 || st_fail(error, "the connection failed: %s", strerror(failure));
}
