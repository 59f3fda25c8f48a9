/* `stctl cache flush`. */
#include <string.h>

#include "stctl/command.h"
#include "stctl/output.h"
#include "stctl/table.h"

static bool print_flushed(void *context, const st_json *reply, st_str text, st_error *error) {
    (void)context;
    (void)text;
    st_buf out = {0};
    st_buf_puts(&out, "Cached blocks dropped: ");
    st_table_append_value(&out, st_json_get(reply, "blocks"));
    st_buf_puts(&out, "\n");
    st_output_text(stdout, st_buf_str(&out));
    st_buf_free(&out);
    return st_output_flush(error);
}

static st_exit run(const st_invocation *invocation, st_error *error) {
    if (strcmp(invocation->operand, "flush") != 0) {
        st_error_set(error, "cache takes flush, not \"%s\"", invocation->operand);
        return ST_EXIT_USAGE;
    }
    st_call call = {.path = "/admin/cache/flush",
                    .body = "{}",
                    .admin = true,
                    .on_reply = invocation->json ? st_output_json : print_flushed};
    return st_client_call(&invocation->client, &call, error);
}

static const st_flag FLAGS[] = {ST_COMMON_FLAGS};

const st_command ST_COMMAND_CACHE = {
    .name = "cache",
    .operand = "flush",
    .summary = "Drop every KV block that no request is using",
    .help = "\nExample: stctl cache flush\n",
    .flags = FLAGS,
    .flag_count = ST_COUNT(FLAGS),
    .run = run,
};
