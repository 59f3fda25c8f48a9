#include "engine/system.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/log.h"

/* An abstract name follows a NUL. */
enum { NAME_OFFSET = offsetof(struct sockaddr_un, sun_path) + 1 };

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

static int open_socket(void) {
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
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

int st_system_listen(st_buf *address, st_error *error) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = sizeof name;
    int fd = open_socket();
    if (fd < 0 || bind(fd, (struct sockaddr *)&name, sizeof name.sun_family) != 0 ||
        listen(fd, SOMAXCONN) != 0 || getsockname(fd, (struct sockaddr *)&name, &length) != 0)
        return give_up(fd, "listen for peers", error);
    st_buf_append(address, name.sun_path + 1, length - NAME_OFFSET);
    return fd;
}

int st_system_accept(int listener, st_error *error) {
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    return fd < 0 ? give_up(fd, "accept a peer", error) : if_same_user(fd, error);
}

int st_system_connect(st_str address, st_error *error) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    if (address.length == 0 || address.length > sizeof name - NAME_OFFSET) {
        st_error_set(error, "its address of %zu bytes is not a socket's name", address.length);
        return -1;
    }
    memcpy(name.sun_path + 1, address.data, address.length);
    int fd = open_socket();
    if (fd < 0 || connect(fd, (struct sockaddr *)&name, NAME_OFFSET + address.length) != 0)
        return give_up(fd, "connect", error);
    return if_same_user(fd, error);
}
