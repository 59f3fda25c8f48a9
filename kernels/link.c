#include "kernels/link.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

static bool wait_for_socket(st_link_end end, st_error *error) {
    struct pollfd watch = {.fd = end.socket, .events = end.sending ? POLLOUT : POLLIN};
    if (poll(&watch, 1, (int)(end.timeout_s * 1000)) == 0)
        return st_fail(error, "the peer made no progress for %g s", end.timeout_s);
    return true;
}

bool st_link_pass_bytes(st_link_end end, void *bytes, uint64_t length, st_error *error) {
    for (char *next = bytes; length > 0;) {
        ssize_t passed = end.sending ? send(end.socket, next, length, MSG_DONTWAIT | MSG_NOSIGNAL)
                                     : recv(end.socket, next, length, MSG_DONTWAIT);
        if (passed > 0) {
            next += passed;
            length -= (uint64_t)passed;
        } else if (passed == 0) {
            return st_fail(error, "the connection was closed");
        } else if (errno != EAGAIN && errno != EINTR) {
            return st_fail(error, "the connection broke: %s", strerror(errno));
        } else if (!wait_for_socket(end, error)) {
            return false;
        }
    }
    return true;
}
