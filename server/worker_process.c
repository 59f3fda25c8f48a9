#include "server/worker_process.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/memory.h"
#include "server/outbox.h"

enum {
    FRONT_FD = 3,
    TICK_MS = 250,
    SILENCE_MS = 8 * ST_HEARTBEAT_MS,
    LOADING_SILENCE_MS = 60000, /* a driver or a cold disk can hold up a whole process */
    EXIT_MS = 5000,
    READ_BYTES = 64 << 10,
};

struct st_worker_process {
    uv_process_t child;
    uv_pipe_t socket;
    uv_timer_t timer;
    uint32_t open_handles;
    st_worker_watcher watcher;
    st_outbox outbox;
    st_message_reader *reader;
    bool connected, loaded, exited, crashed;
    /* Counted in ticks, not read from a clock, so that a stall of the front's own is not blamed. */
    uint32_t silent_ms;
    st_error why; /* the first cause known */
    char input[READ_BYTES];
};

void st_process_die_with_parent(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static void on_closed(uv_handle_t *handle) {
    st_worker_process *process = handle->data;
    if (--process->open_handles > 0)
        return;
    st_outbox_free(&process->outbox);
    st_message_reader_free(process->reader);
    free(process);
}

static void end_if_over(st_worker_process *process) {
    if (process->connected || !process->exited)
        return;
    uv_close((uv_handle_t *)&process->timer, on_closed);
    uv_close((uv_handle_t *)&process->child, on_closed);
    process->watcher.ended(process->watcher.context, process->why.message, process->crashed);
}

void st_worker_process_stop(st_worker_process *process) {
    if (!process->connected)
        return;
    process->connected = false;
    process->silent_ms = 0;
    uv_close((uv_handle_t *)&process->socket, on_closed);
    process->watcher.lost(process->watcher.context);
    end_if_over(process);
}

void st_worker_process_kill(st_worker_process *process, const char *why) {
    if (!process->why.message[0])
        st_error_set(&process->why, "%s", why);
    if (!process->exited)
        uv_process_kill(&process->child, SIGKILL);
    st_worker_process_stop(process);
}

static bool is_fault(int signal_number) {
    return signal_number == SIGSEGV || signal_number == SIGBUS || signal_number == SIGILL ||
           signal_number == SIGFPE || signal_number == SIGABRT || signal_number == SIGTRAP;
}

static void on_child_exit(uv_process_t *child, int64_t status, int signal_number) {
    st_worker_process *process = child->data;
    process->exited = true;
    if (!process->why.message[0])
        process->crashed = is_fault(signal_number);
    if (!process->why.message[0] && signal_number)
        st_error_set(&process->why, "it was ended by signal %d (%s)%s", signal_number,
                     strsignal(signal_number),
                     signal_number == SIGKILL ? ", perhaps for lack of memory" : "");
    else if (!process->why.message[0])
        st_error_set(&process->why, "it exited with status %d", (int)status);
    end_if_over(process); /* if still connected, its last words are yet to be read */
}

static void on_tick(uv_timer_t *timer) {
    st_worker_process *process = timer->data;
    process->silent_ms += TICK_MS;
    if (!process->connected && process->silent_ms >= EXIT_MS)
        st_worker_process_kill(process, "it did not exit when its socket closed, and was killed");
    else if (process->connected &&
             process->silent_ms >= (process->loaded ? SILENCE_MS : LOADING_SILENCE_MS))
        st_worker_process_kill(process, "its heartbeats stopped, so it was killed");
}

static void take_messages(st_worker_process *process) {
    st_message message;
    st_error error;
    while (process->connected) {
        st_read_status status = st_message_reader_next(process->reader, &message, &error);
        if (status == ST_READ_MORE)
            return;
        if (status == ST_READ_ERROR) {
            st_worker_process_kill(process, error.message);
        } else if (message.type == ST_MESSAGE_FAILED) {
            st_error_set(&process->why, "%.*s", ST_STR_ARGS(message.failed));
            process->crashed = true;
            st_worker_process_stop(process);
        } else if (message.type != ST_MESSAGE_HEARTBEAT) {
            process->loaded |= message.type == ST_MESSAGE_LOADED;
            process->watcher.message(process->watcher.context, &message);
        }
    }
}

static void provide_buffer(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
    (void)suggested;
    st_worker_process *process = handle->data;
    *buffer = uv_buf_init(process->input, sizeof process->input);
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *buffer) {
    st_worker_process *process = stream->data;
    if (count < 0) {
        st_worker_process_stop(process);
    } else if (count > 0) {
        process->silent_ms = 0;
        st_message_reader_feed(process->reader, buffer->base, (size_t)count);
        take_messages(process);
    }
}

void st_worker_process_send(st_worker_process *process, const st_message *message) {
    if (!process->connected)
        return;
    st_message_encode(&process->outbox.pending, message);
    if (!st_outbox_flush(&process->outbox))
        st_buf_clear(&process->outbox.pending); /* the reading side will find it broken too */
}

static bool is_overridden(const char *variable, char *const *variables) {
    for (; *variables; variables++)
        if (strncmp(variable, *variables, strcspn(*variables, "=") + 1) == 0)
            return true;
    return false;
}

static char **merge_environment(char *const *variables) {
    ST_VECTOR(char *) merged = {0};
    for (char **each = environ; *each; each++)
        if (!is_overridden(*each, variables))
            ST_PUSH(&merged, *each);
    for (; *variables; variables++)
        ST_PUSH(&merged, *variables);
    ST_PUSH(&merged, NULL);
    return merged.items;
}

static int spawn(uv_loop_t *loop, st_worker_process *process, char *const *variables) {
    char *arguments[] = {"stserve", "worker", "--front-fd", "3", NULL};
    uv_stdio_container_t files[] = {
        {.flags = UV_IGNORE},
        {.flags = UV_INHERIT_FD, .data.fd = STDERR_FILENO}, /* stdout is the front's one line */
        {.flags = UV_INHERIT_FD, .data.fd = STDERR_FILENO},
        [FRONT_FD] = {.flags = UV_CREATE_PIPE | UV_READABLE_PIPE | UV_WRITABLE_PIPE,
                      .data.stream = (uv_stream_t *)&process->socket},
    };
    uv_process_options_t options = {
        .exit_cb = on_child_exit,
        .file = "/proc/self/exe", /* the same program, even if its file has been replaced */
        .args = arguments,
        .env = merge_environment(variables),
        .stdio_count = ST_COUNT(files),
        .stdio = files,
    };
    int status = uv_spawn(loop, &process->child, &options);
    free(options.env);
    return status;
}

st_worker_process *st_worker_process_start(uv_loop_t *loop, char *const *variables,
                                           st_worker_watcher watcher, st_error *error) {
    st_worker_process *process = st_alloc(1, sizeof *process);
    process->watcher = watcher;
    process->reader = st_message_reader_create();
    process->outbox.stream = (uv_stream_t *)&process->socket;
    uv_pipe_init(loop, &process->socket, 0);
    uv_timer_init(loop, &process->timer);
    int status = spawn(loop, process, variables);
    process->child.data = process->socket.data = process->timer.data = process;
    process->open_handles = 3;
    if (status != 0) {
        st_error_set(error, "its process could not be started: %s", uv_strerror(status));
        uv_close((uv_handle_t *)&process->child, on_closed);
        uv_close((uv_handle_t *)&process->socket, on_closed);
        uv_close((uv_handle_t *)&process->timer, on_closed);
        return NULL;
    }
    process->connected = true;
    uv_read_start((uv_stream_t *)&process->socket, provide_buffer, on_read);
    uv_timer_start(&process->timer, on_tick, TICK_MS, TICK_MS);
    return process;
}

int st_worker_process_id(const st_worker_process *process) {
    return process->child.pid;
}
