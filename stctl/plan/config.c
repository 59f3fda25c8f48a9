/* A topology as stserve's config file. */
#include <stdlib.h>
#include <sys/stat.h>

#include "stctl/plan/plan.h"

typedef struct {
    st_role role;
    const st_worker_kind *kind;
    uint32_t first_gpu;
} placed_worker;

static void write_entry(const st_plan_question *question, placed_worker worker, st_buf *out) {
    st_buf_printf(out, "    {\"role\": \"%s\", \"devices\": [", st_role_name(worker.role));
    for (uint32_t rank = 0; rank < st_worker_kind_ranks(worker.kind); rank++) {
        st_buf_puts(out, rank ? ", " : "");
        if (st_profile_is_of_cpu(&question->profile))
            st_buf_puts(out, "\"cpu\"");
        else
            st_buf_printf(out, "\"cuda:%u\"", worker.first_gpu + rank);
    }
    st_buf_printf(out, "], \"tensor_parallel\": %u, \"pipeline_parallel\": %u}",
                  worker.kind->tensor_parallel, worker.kind->pipeline_parallel);
}

static void write_command(placed_worker worker, uint32_t node, st_buf *out) {
    st_buf_printf(out,
                  "// node %u: stserve worker --join FRONT:7000 --config FILE --role %s "
                  "--tensor-parallel %u --pipeline-parallel %u --devices ",
                  node, st_role_name(worker.role), worker.kind->tensor_parallel,
                  worker.kind->pipeline_parallel);
    for (uint32_t rank = 0; rank < st_worker_kind_ranks(worker.kind); rank++)
        st_buf_printf(out, rank ? ",%u" : "%u", worker.first_gpu + rank);
    st_buf_puts(out, "\n");
}

/* A config can name only its own machine's devices, so other nodes' workers become commands. */
static void write_workers(const st_plan_question *question, const st_topology *topology,
                          st_buf *entries, st_buf *commands) {
    uint32_t *nodes = st_alloc(question->hardware.gpus, sizeof *nodes);
    uint32_t *firsts = st_alloc(question->hardware.gpus, sizeof *firsts);
    bool placed = st_topology_place(topology, question->hardware, nodes, firsts);
    ST_ASSERT(placed);
    for (int role = 0, index = 0; role < ST_ROLES; role++) {
        for (uint32_t i = 0; i < topology->pools[role].workers; i++, index++) {
            placed_worker worker = {(st_role)role, &topology->pools[role].kind, firsts[index]};
            if (nodes[index] > 0) {
                write_command(worker, nodes[index], commands);
                continue;
            }
            st_buf_puts(entries, entries->length ? ",\n" : "");
            write_entry(question, worker, entries);
        }
    }
    free(nodes);
    free(firsts);
}

/* A folder's path would otherwise be taken from wherever the file is. */
static void write_model(const char *name, st_buf *out) {
    struct stat status;
    char *path = stat(name, &status) == 0 && S_ISDIR(status.st_mode) ? realpath(name, NULL) : NULL;
    st_json_write_string(out, st_str_from(path ? path : name));
    free(path);
}

void st_plan_write_config(const st_plan_question *question, const st_topology *topology,
                          st_buf *out) {
    const st_profile *profile = &question->profile;
    const st_workload_options *objectives = &question->workload.options;
    st_buf entries = {0}, commands = {0};
    write_workers(question, topology, &entries, &commands);
    if (commands.length > 0)
        st_buf_printf(
            out,
            "// This file starts the front and the workers of node 0. Write a secret to "
            "cluster.secret\n// beside it, copy both to the other nodes, and there run:\n%s",
            commands.data);
    st_buf_puts(out, "{\n  \"model\": ");
    write_model(question->model_name, out);
    st_buf_printf(out, ",\n  \"workers\": [\n%s\n  ],\n", st_buf_str(&entries).data);
    if (commands.length > 0)
        st_buf_puts(out, "  \"cluster\": {\"listen\": \"0.0.0.0:7000\", \"secret_file\": "
                         "\"cluster.secret\"},\n");
    if (st_profile_is_of_cpu(profile))
        st_buf_printf(out, "  \"cache\": {\"blocks\": %u},\n",
                      (uint32_t)(st_topology_context(topology) / ST_PLANNED_BLOCK_TOKENS));
    st_buf_printf(out,
                  "  \"batch\": {\"rows\": %u, \"sequences\": %u},\n"
                  "  \"slo\": {\"ttft_ms\": %.9g, \"tpot_ms\": %.9g}\n}\n",
                  profile->batch.rows, profile->batch.sequences, objectives->ttft_s * 1e3,
                  objectives->tpot_s * 1e3);
    st_buf_free(&entries);
    st_buf_free(&commands);
}
