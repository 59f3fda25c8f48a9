/* `stctl requests` and `stctl cancel`. */
#include <stdlib.h>

#include "stctl/command.h"
#include "stctl/output.h"
#include "stctl/table.h"

static const st_column COLUMNS[] = {
    {"ID", "id", NULL},
    {"STATE", "state", NULL},
    {"WORKER", "worker", NULL},
    {"ATTEMPT", "attempt", NULL},
    {"AGE(S)", "age_s", NULL},
    {"SEQUENCES", "sequences", NULL},
    {"PROMPT", "prompt_tokens", NULL},
    {"CACHED", "cached_tokens", NULL},
    {"GENERATED", "completion_tokens", NULL},
    {"LIMIT", "max_tokens", NULL},
};

static bool print_requests(void *context, const st_json *reply, st_str text, st_error *error) {
    (void)context;
    (void)text;
    const st_json *requests = st_json_get(reply, "requests");
    if (st_json_type_of(requests) != ST_JSON_ARRAY)
        return st_fail(error, "the reply lists no requests, so it is not stserve's; check --url");
    st_buf out = {0};
    if (st_json_count(requests) > 0)
        st_table_append(&out, COLUMNS, ST_COUNT(COLUMNS), requests);
    else
        st_buf_puts(&out, "No request is in flight.\n");
    st_output_text(stdout, st_buf_str(&out));
    st_buf_free(&out);
    return st_output_flush(error);
}

static st_exit list(const st_invocation *invocation, st_error *error) {
    st_call call = {.path = "/admin/requests",
                    .on_reply = invocation->json ? st_output_json : print_requests};
    return st_client_call(&invocation->client, &call, error);
}

static bool print_cancelled(void *context, const st_json *reply, st_str text, st_error *error) {
    (void)context;
    (void)reply;
    (void)text;
    puts("The request has been cancelled.");
    return st_output_flush(error);
}

static st_exit cancel(const st_invocation *invocation, st_error *error) {
    char *path = st_client_path("/admin/requests/", invocation->operand, "/cancel");
    st_call call = {.path = path,
                    .body = "{}",
                    .admin = true,
                    .on_reply = invocation->json ? st_output_json : print_cancelled};
    st_exit outcome = st_client_call(&invocation->client, &call, error);
    free(path);
    return outcome;
}

static const st_flag FLAGS[] = {ST_COMMON_FLAGS};

const st_command ST_COMMAND_REQUESTS = {
    .name = "requests",
    .summary = "List the requests in flight, oldest first",
    .help = "\nExample: stctl requests\n",
    .flags = FLAGS,
    .flag_count = ST_COUNT(FLAGS),
    .run = list,
};

const st_command ST_COMMAND_CANCEL = {
    .name = "cancel",
    .operand = "ID",
    .summary = "End a request in flight; its client gets an error",
    .help = "\nExample: stctl cancel 5f0c2a9e41d7b3686d1e07c4a2b9f835\n",
    .flags = FLAGS,
    .flag_count = ST_COUNT(FLAGS),
    .run = cancel,
};
