/* stserve: the front, or one of the workers that it starts. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/config_flags.h"
#include "base/version.h"
#include "engine/engine.h"
#include "server/front.h"
#include "server/worker_process.h"

/* The descriptor in `stserve worker --front-fd N`, or -1 for any other command line. */
static int front_fd(int argc, char **argv) {
    if (argc != 4 || strcmp(argv[1], "worker") != 0 || strcmp(argv[2], "--front-fd") != 0)
        return -1;
    char *end = NULL;
    long fd = strtol(argv[3], &end, 10);
    return end > argv[3] && !*end && fd >= 0 && fd <= INT_MAX ? (int)fd : -1;
}

/* A front that died before this point has closed the socket, which ends the worker as well. */
static int run_worker(int fd) {
    st_process_die_with_parent();
    prctl(PR_SET_NAME, "stserve-worker");
    setpgid(0, 0);            /* so that Ctrl-C reaches the front alone, which drains */
    signal(SIGTTOU, SIG_IGN); /* it may still log to the terminal */
    signal(SIGPIPE, SIG_IGN);
    return st_engine_run(fd);
}

static int act(st_action action, st_config *config, st_error *error) {
    if (action == ST_ACTION_SERVE)
        return st_front_run(config, st_engine_count_gpus, error);
    st_buf text = {0};
    if (action == ST_ACTION_CHECK)
        st_config_write(config, &text);
    else
        st_buf_puts(&text, action == ST_ACTION_HELP ? ST_USAGE : "stserve " ST_VERSION "\n");
    bool written = fwrite(text.data, 1, text.length, stdout) == text.length && fflush(stdout) == 0;
    st_buf_free(&text);
    return written || st_fail(error, "cannot write to standard output") ? 0 : ST_EXIT_FAILURE;
}

int main(int argc, char **argv) {
    int fd = front_fd(argc, argv);
    if (fd >= 0)
        return run_worker(fd);
    st_config config = {0};
    st_action action = ST_ACTION_SERVE;
    st_error error = {0};
    int status = st_config_from_arguments(&config, &action, argc, argv, &error)
                     ? act(action, &config, &error)
                     : ST_EXIT_USAGE;
    if (status != 0)
        fprintf(stderr, "stserve: %s\n", error.message);
    st_config_free(&config);
    return status;
}
