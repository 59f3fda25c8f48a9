/* `stctl status`: the workers and their pools, once. */
#include "stctl/command.h"
#include "stctl/output.h"

/* Where a column's value lies in a worker's object. */
typedef struct {
    const char *heading, *key, *inner_key;
} column;

static const column COLUMNS[] = {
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
};

static void append_value(st_buf *out, const st_json *value) {
    st_str text = ST_STR("-");
    if (st_json_count(value) == 0) {
        if (!st_json_string(value, &text))
            st_json_number_source(value, &text);
        st_buf_append_str(out, text);
    }
    ST_JSON_FOREACH (item, value) {
        append_value(out, item);
        st_buf_puts(out, st_json_next(item) ? "," : "");
    }
}

/* Without a worker, it is the heading. Returns how wide it is. */
static int append_cell(st_buf *out, const column *c, const st_json *worker) {
    size_t before = out->length;
    const st_json *value = st_json_get(worker, c->key);
    if (worker)
        append_value(out, c->inner_key ? st_json_get(value, c->inner_key) : value);
    else
        st_buf_puts(out, c->heading);
    return (int)(out->length - before);
}

static void append_row(st_buf *out, const int *widths, const st_json *worker) {
    for (size_t i = 0; i < ST_COUNT(COLUMNS); i++) {
        int padding = widths[i] - append_cell(out, &COLUMNS[i], worker) + 2;
        st_buf_printf(out, "%*s", i + 1 < ST_COUNT(COLUMNS) ? padding : 0, "");
    }
    st_buf_puts(out, "\n");
}

static void append_table(st_buf *out, const st_json *workers) {
    int widths[ST_COUNT(COLUMNS)];
    st_buf scratch = {0};
    for (size_t i = 0; i < ST_COUNT(COLUMNS); i++) {
        widths[i] = append_cell(&scratch, &COLUMNS[i], NULL);
        ST_JSON_FOREACH (worker, workers) {
            int width = append_cell(&scratch, &COLUMNS[i], worker);
            widths[i] = ST_MAX(widths[i], width);
        }
    }
    st_buf_free(&scratch);
    append_row(out, widths, NULL);
    ST_JSON_FOREACH (worker, workers)
        append_row(out, widths, worker);
}

static void append_member(st_buf *out, const char *label, const st_json *object, const char *key) {
    st_buf_puts(out, label);
    append_value(out, st_json_get(object, key));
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
    append_table(&out, workers);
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
