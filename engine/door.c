#include "engine/door.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "engine/system.h"
#include "kernels/link.h"

/* Threads look in turn, and one may let in another's caller, so they look again this often. */
enum { LOOK_MS = 5, KEPT_S = 120 };

typedef struct {
    int socket;
    double arrived_s;
    st_knock knock;
    size_t heard; /* bytes of the knock */
} caller;

struct st_door {
    int listener;
    st_buf address;
    pthread_mutex_t lock; /* for the callers, and for accepting */
    ST_VECTOR(caller) callers;
};

st_door *st_door_open(st_error *error) {
    st_buf address = {0};
    int listener = st_system_listen(&address, error);
    if (listener < 0)
        return NULL;
    st_door *door = st_alloc(1, sizeof *door);
    door->listener = listener;
    door->address = address;
    pthread_mutex_init(&door->lock, NULL);
    return door;
}

void st_door_close(st_door *door) {
    for (size_t i = 0; i < door->callers.count; i++)
        close(door->callers.items[i].socket);
    close(door->listener);
    pthread_mutex_destroy(&door->lock);
    st_buf_free(&door->address);
    free(door->callers.items);
    free(door);
}

st_str st_door_address(const st_door *door) {
    return st_buf_str(&door->address);
}

int st_door_knock(st_str address, st_knock knock, double timeout_s, st_error *error) {
    int socket = st_system_connect(address, error);
    if (socket < 0 ||
        st_link_pass_bytes((st_link_end){socket, true, timeout_s}, &knock, sizeof knock, error))
        return socket;
    close(socket);
    return -1;
}

static void let_callers_in(st_door *door) {
    for (struct pollfd watch = {door->listener, POLLIN, 0}; poll(&watch, 1, 0) > 0;) {
        st_error error;
        int socket = st_system_accept(door->listener, &error);
        if (socket < 0) {
            st_log(ST_LOG_WARNING, "%s", error.message);
            return;
        }
        ST_PUSH(&door->callers, (caller){.socket = socket, .arrived_s = st_clock_monotonic_s()});
    }
}

/* False for a caller that is not worth keeping. */
static bool listen_to(caller *visitor) {
    size_t length = 0;
    if (visitor->heard < sizeof visitor->knock &&
        !st_system_read(visitor->socket, (char *)&visitor->knock + visitor->heard,
                        sizeof visitor->knock - visitor->heard, &length))
        return false;
    visitor->heard += length;
    return st_clock_monotonic_s() - visitor->arrived_s < KEPT_S;
}

static int take_caller(st_door *door, st_knock knock) {
    int socket = -1;
    size_t kept = 0;
    pthread_mutex_lock(&door->lock);
    let_callers_in(door);
    for (size_t i = 0; i < door->callers.count; i++) {
        caller *visitor = &door->callers.items[i];
        if (!listen_to(visitor))
            close(visitor->socket);
        else if (socket < 0 && visitor->heard == sizeof knock &&
                 memcmp(&visitor->knock, &knock, sizeof knock) == 0)
            socket = visitor->socket;
        else
            door->callers.items[kept++] = *visitor;
    }
    door->callers.count = kept;
    pthread_mutex_unlock(&door->lock);
    return socket;
}

int st_door_await(st_door *door, st_knock knock, int cancel_fd, double timeout_s, st_error *error) {
    double deadline_s = st_clock_monotonic_s() + timeout_s;
    struct pollfd cancel = {cancel_fd, POLLIN, 0};
    do {
        int socket = take_caller(door, knock);
        if (socket >= 0)
            return socket;
    } while (poll(&cancel, 1, LOOK_MS) <= 0 && st_clock_monotonic_s() < deadline_s);
    st_error_set(error, "rank %u did not connect within %g s", knock.caller_rank, timeout_s);
    return -1;
}
