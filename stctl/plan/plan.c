/* `stctl plan`: reads its flags, the model and the profile, and publishes the answer. */
#include "stctl/plan/plan.h"

#include <math.h>
#include <stdlib.h>

#include "base/config/schema.h"
#include "base/embed.h"
#include "base/output_file.h"
#include "models/hub/hub.h"
#include "stctl/output.h"

enum {
    MODEL = ST_FLAG_AFTER_WORKLOAD,
    GPUS,
    GPUS_PER_NODE,
    PROFILE,
    LAYOUT,
    LINK_GBS,
    LINK_LATENCY_US,
    MIGRATION_GBS,
    NETWORK_GBS,
    OUTPUT,
    FLAG_COUNT,
};

static const st_flag FLAGS[FLAG_COUNT] = {
    ST_COMMON_FLAGS,
    ST_WORKLOAD_FLAGS,
    [MODEL] = {"--model", "NAME|DIR"},
    [GPUS] = {"--gpus", "N"},
    [GPUS_PER_NODE] = {"--gpus-per-node", "N"},
    [PROFILE] = {"--profile", "FILE"},
    [LAYOUT] = {"--layout", "LAYOUT"},
    [LINK_GBS] = {"--link-gbs", "GB/S"},
    [LINK_LATENCY_US] = {"--link-latency-us", "US"},
    [MIGRATION_GBS] = {"--migration-gbs", "GB/S"},
    [NETWORK_GBS] = {"--network-gbs", "GB/S"},
    [OUTPUT] = {"--output", "FILE"},
};

enum { USUAL_GPUS_PER_NODE = 8, MAX_PROFILE_BYTES = 16 << 20 };

typedef struct {
    double link_gbs, latency_us, network_gbs;
} assumptions;

/* NVLink and a 400 Gbit/s adapter for each GPU; Unix sockets and 10 Gbit/s Ethernet. */
static const assumptions OF_GPUS = {300, 20, 40}, OF_CPUS = {1, 50, 1};

/* A link's kernel has four multiprocessors, each taken to carry 10 GB/s. */
static const double MOST_MIGRATION_GBS = 40;

ST_EMBED(st_h100_profile, "stctl/plan/h100.json");

static bool read_profile(st_plan_question *question, const char *path, st_error *error) {
    st_buf text = {0};
    if (!path)
        st_buf_puts(&text, st_h100_profile);
    bool read = !path || st_buf_read_file(&text, path, MAX_PROFILE_BYTES, error);
    bool parsed = read && st_profile_parse(&question->profile, st_buf_str(&text), error);
    if (path && read && !parsed)
        st_error_prefix(error, "%s", path);
    st_buf_free(&text);
    if (parsed)
        question->fit = st_step_fit_create(&question->profile);
    return parsed;
}

static bool read_hardware(st_plan_question *question, st_flag_reader reader) {
    st_hardware *hardware = &question->hardware;
    assumptions assumed = st_profile_is_of_cpu(&question->profile) ? OF_CPUS : OF_GPUS;
    hardware->gpus_per_node = USUAL_GPUS_PER_NODE;
    if (!st_read_count_flag(reader, GPUS, ST_MAX_WORKERS, &hardware->gpus) ||
        !st_read_count_flag(reader, GPUS_PER_NODE, ST_MAX_RANKS, &hardware->gpus_per_node) ||
        !st_read_positive_flag(reader, LINK_GBS, &assumed.link_gbs) ||
        !st_read_positive_flag(reader, LINK_LATENCY_US, &assumed.latency_us) ||
        !st_read_positive_flag(reader, NETWORK_GBS, &assumed.network_gbs))
        return false;
    double migration_gbs = fmin(assumed.link_gbs, MOST_MIGRATION_GBS);
    if (!st_read_positive_flag(reader, MIGRATION_GBS, &migration_gbs))
        return false;
    question->migration_bytes_per_s = migration_gbs * 1e9;
    question->node_link = (st_link_speed){assumed.link_gbs * 1e9, assumed.latency_us / 1e6};
    question->network = (st_link_speed){.bytes_per_s = assumed.network_gbs * 1e9};
    return true;
}

static bool check_flags(st_flag_reader reader, const st_workload_options *options) {
    static const size_t NEEDED[] = {MODEL, GPUS, ST_FLAG_TTFT_MS, ST_FLAG_TPOT_MS};
    for (size_t i = 0; i < ST_COUNT(NEEDED); i++)
        if (!st_arguments_last(reader.given, NEEDED[i]))
            return st_fail(reader.error, "plan needs %s; --help has an example",
                           FLAGS[NEEDED[i]].name);
    if (options->arrivals == ST_ARRIVALS_CLOSED)
        return st_fail(reader.error, "goodput is a rate, so --arrivals cannot be closed");
    if (options->rates.count > 0 && !st_arguments_last(reader.given, LAYOUT))
        return st_fail(reader.error, "--rate predicts what a --layout does; name one");
    return st_output_file_check(st_arguments_last(reader.given, OUTPUT), reader.error);
}

static bool is_hybrid(const st_model *model) {
    return model->recurrent.key_heads > 0 || model->full_heads.head_dim > 0;
}

static bool read_question(st_plan_question *question, const st_arguments *given, st_error *error) {
    st_flag_reader reader = {FLAGS, given, error};
    st_workload_options options;
    if (!st_workload_options_read(&options, reader) || !check_flags(reader, &options) ||
        !read_profile(question, st_arguments_last(given, PROFILE), error) ||
        !read_hardware(question, reader))
        return false;
    question->model_name = st_arguments_last(given, MODEL);
    question->model_folder = st_hub_resolve(question->model_name, (st_hub_options){0}, error);
    if (!question->model_folder ||
        !st_model_read(&question->model, question->model_folder, error) ||
        !st_profile_check_model(&question->profile, ST_MODEL_SHAPE(&question->model),
                                is_hybrid(&question->model), error))
        return false;
    question->cache = st_cache_plan_of(&question->model, ST_KV_16_BITS, ST_PLANNED_BLOCK_TOKENS);
    if (options.max_context == 0 || options.max_context > question->model.max_positions)
        options.max_context = question->model.max_positions;
    options.tokenizer = options.tokenizer ? options.tokenizer : question->model_folder;
    options.arrivals =
        options.arrivals == ST_ARRIVALS_AUTO ? ST_ARRIVALS_POISSON : options.arrivals;
    return st_workload_open(&question->workload, options, error);
}

static bool answer_question(st_plan_question *question, const st_arguments *given,
                            st_plan_answer *answer, st_error *error) {
    st_topology *named = st_alloc(given->flags.count, sizeof *named);
    size_t count = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < given->flags.count; i++)
        if (given->flags.items[i].id == LAYOUT)
            ok =
                st_plan_parse_layout(question, given->flags.items[i].value, &named[count++], error);
    ok = ok && st_plan_answer_question(question, named, count, answer, error);
    free(named);
    return ok;
}

static bool write_config(const st_plan_question *question, const st_topology *topology,
                         const char *path, bool explains, st_error *error) {
    st_buf text = {0};
    st_plan_write_config(question, topology, &text);
    bool written = st_output_file_write(path, st_buf_str(&text), error);
    st_buf_clear(&text);
    st_buf_puts(&text, "\nWrote the config of ");
    st_plan_write_layout(topology, &text);
    st_buf_printf(&text, " to %s, for `stserve --config`.\n", path);
    st_plan_write_joining(question, topology, &text);
    if (written && explains)
        st_output_text(stdout, st_buf_str(&text));
    st_buf_free(&text);
    return written;
}

static bool publish(const st_plan_question *question, const st_plan_answer *answer,
                    const st_invocation *invocation, st_error *error) {
    st_buf text = {0};
    (invocation->json ? st_plan_write_json : st_plan_write_text)(question, answer, &text);
    st_output_text(stdout, st_buf_str(&text));
    st_buf_free(&text);
    if (answer->rows.count == 0 || answer->rows.items[0].forecast.rate == 0)
        return st_fail(error, "no layout brings 90%% of these requests within the objectives, even "
                              "at a low rate; raise --ttft-ms or --tpot-ms, or set --max-context");
    const char *path = st_arguments_last(invocation->arguments, OUTPUT);
    return !path ||
           write_config(question, &answer->rows.items[0].topology, path, !invocation->json, error);
}

static st_exit run(const st_invocation *invocation, st_error *error) {
    st_plan_question question = {0};
    st_plan_answer answer = {0};
    st_exit outcome = ST_EXIT_USAGE;
    if (read_question(&question, invocation->arguments, error) &&
        answer_question(&question, invocation->arguments, &answer, error))
        outcome = publish(&question, &answer, invocation, error) ? ST_EXIT_OK : ST_EXIT_FAILED;
    free(answer.rows.items);
    st_workload_free(&question.workload);
    st_step_fit_free(&question.fit);
    st_profile_free(&question.profile);
    free(question.model_folder);
    return outcome;
}

const st_command ST_COMMAND_PLAN = {
    .name = "plan",
    .summary = "Find, by simulation, the workers that give some GPUs the most goodput",
    .help =
        "  --model NAME|DIR  only its config is read\n"
        "  --gpus N         how many there are\n"
        "  --gpus-per-node N  no worker lies across two nodes (8)\n"
        "  --profile FILE   what `stserve --profile` measured (an H100's)\n"
        "  --link-gbs GB/S, --link-latency-us US, --migration-gbs GB/S\n"
        "                   of collectives and of KV blocks within a node (300, 20, 40);\n"
        "                   `stctl doctor --links` measures them\n"
        "  --network-gbs GB/S  between nodes (40)\n"
        "  --layout LAYOUT  only this one, such as both:8, prefill:2:tp2,decode:4, or auto for\n"
        "                   the server's default; may be repeated. With --rate, predicts its\n"
        "                   attainment\n"
        "  --output FILE    write the first layout's config\n" ST_WORKLOAD_HELP
        "\nExample: stctl plan --model Qwen/Qwen3-8B --gpus 8 --trace azure.csv \\\n"
        "           --ttft-ms 500 --tpot-ms 25 --output cluster.json\n",
    .flags = FLAGS,
    .flag_count = FLAG_COUNT,
    .run = run,
};
