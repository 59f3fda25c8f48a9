/* `stctl status`: the workers and their pools, once. */
#include "stctl/command.h"
#include "stctl/output.h"
#include "stctl/table.h"

static const st_column COLUMNS[] = {
    {"WORKER", "id", NULL},
    {"ROLE", "role", NULL},
    {"STATE", "state", NULL},
    {"BACKEND", "backend", NULL},
    {"DEVICES", "devices", NULL},
    {"PIDS", "pids", NULL},
    {"RUNNING", "requests", "running"},
    {"WAITING", "requests", "waiting"},
    {"BLOCKS", "blocks", "total"},
    {"USED", "blocks", "used"},
    {"CACHED", "blocks", "cached"},
    {"FREE", "blocks", "free"},
    {"NAME", "name", NULL},
    {"HOSTS", "hosts", NULL},
};

/* The last two say something only of workers that have joined. */
static size_t count_columns(const st_json *workers) {
    ST_JSON_FOREACH (worker, workers)
        if (st_json_get(worker, "name"))
            return ST_COUNT(COLUMNS);
    return ST_COUNT(COLUMNS) - 2;
}

static void append_member(st_buf *out, const char *label, const st_json *object, const char *key) {
    st_buf_puts(out, label);
    st_table_append_value(out, st_json_get(object, key));
}

static bool print_status(void *context, const st_json *status, st_str text, st_error *error) {
    (void)context;
    (void)text;
    const st_json *workers = st_json_get(status, "workers");
    const st_json *migration = st_json_get(status, "migration");
    if (st_json_type_of(workers) != ST_JSON_ARRAY)
        return st_fail(error, "the reply lists no workers, so it is not stserve's; check --url");
    st_buf out = {0};
    append_member(&out, "stserve ", status, "version");
    append_member(&out, " serving ", status, "model");
    st_buf_puts(&out, "\n\n");
    st_table_append(&out, COLUMNS, count_columns(workers), workers);
    append_member(&out, "\nMigration: transport ", migration, "transport");
    append_member(&out, ", requests ", migration, "requests");
    append_member(&out, ", blocks ", migration, "blocks");
    append_member(&out, ", bytes ", migration, "bytes");
    st_buf_puts(&out, "\n");
    st_output_text(stdout, st_buf_str(&out));
    st_buf_free(&out);
    return st_output_flush(error);
}

static st_exit run(const st_invocation *invocation, st_error *error) {
    st_call call = {.path = "/admin/status",
                    .on_reply = invocation->json ? st_output_json : print_status};
    return st_client_call(&invocation->client, &call, error);
}

static const st_flag FLAGS[] = {ST_COMMON_FLAGS};

const st_command ST_COMMAND_STATUS = {
    .name = "status",
    .summary = "Show the workers, their requests and their KV blocks",
    .help = "\nExample: stctl status --url http://127.0.0.1:8000\n",
    .flags = FLAGS,
    .flag_count = ST_COUNT(FLAGS),
    .run = run,
};
