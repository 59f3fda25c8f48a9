/* What a command of stctl is. Each has a line in main.c's list. */
#pragma once

#include "base/flags.h"
#include "stctl/client.h"

/* Every command takes these flags, so its own table begins with ST_COMMON_FLAGS and its own ids
 * begin at ST_FLAG_OWN. */
enum { ST_FLAG_URL, ST_FLAG_KEY_FILE, ST_FLAG_JSON, ST_FLAG_HELP, ST_FLAG_OWN };
#define ST_COMMON_FLAGS                                                                            \
    {"--url", "URL"}, {"--key-file", "FILE"}, {"--json", NULL}, {                                  \
        "--help", NULL                                                                             \
    }

typedef struct {
    st_client client;
    bool json;
    const st_arguments *arguments;
    const char *operand; /* NULL if the command takes none */
} st_invocation;

typedef struct {
    const char *name;
    const char *operand; /* what the usage line calls it, or both of them; NULL for none */
    const char *summary;
    const char *help; /* its own flags and an example */
    const st_flag *flags;
    size_t flag_count;
    /* Prints its result on stdout. Fills `error` unless it returns ST_EXIT_OK. */
    st_exit (*run)(const st_invocation *invocation, st_error *error);
} st_command;

extern const st_command ST_COMMAND_STATUS, ST_COMMAND_GENERATE, ST_COMMAND_REQUESTS,
    ST_COMMAND_CANCEL, ST_COMMAND_DRAIN, ST_COMMAND_RESUME, ST_COMMAND_RESTART, ST_COMMAND_ROLE,
    ST_COMMAND_CACHE, ST_COMMAND_PULL, ST_COMMAND_BENCH, ST_COMMAND_PLAN, ST_COMMAND_BATCH,
    ST_COMMAND_CHAT, ST_COMMAND_DOCTOR, ST_COMMAND_TOP, ST_COMMAND_COMPLETION;

extern const st_command *const ST_COMMANDS[];
extern const size_t ST_COMMAND_COUNT;
