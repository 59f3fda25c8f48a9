/* The flags that say what load `bench` sends and `plan` simulates. */
#pragma once

#include "stctl/command.h"

/* A command that takes these has ST_WORKLOAD_FLAGS after the common ones, and its own after that.
 */
enum {
    ST_FLAG_TRACE = ST_FLAG_OWN,
    ST_FLAG_PROMPT_TOKENS,
    ST_FLAG_OUTPUT_TOKENS,
    ST_FLAG_REQUESTS,
    ST_FLAG_MAX_CONTEXT,
    ST_FLAG_TOKENIZER,
    ST_FLAG_ARRIVALS,
    ST_FLAG_RATE,
    ST_FLAG_BURSTINESS,
    ST_FLAG_SEED,
    ST_FLAG_TTFT_MS,
    ST_FLAG_TPOT_MS,
    ST_FLAG_AFTER_WORKLOAD,
};

#define ST_WORKLOAD_FLAGS                                                                          \
    [ST_FLAG_TRACE] = {"--trace", "FILE"}, [ST_FLAG_PROMPT_TOKENS] = {"--prompt-tokens", "N"},     \
    [ST_FLAG_OUTPUT_TOKENS] = {"--output-tokens", "N"}, [ST_FLAG_REQUESTS] = {"--requests", "N"},  \
    [ST_FLAG_MAX_CONTEXT] = {"--max-context", "N"},                                                \
    [ST_FLAG_TOKENIZER] = {"--tokenizer", "MODEL"},                                                \
    [ST_FLAG_ARRIVALS] = {"--arrivals", "poisson|gamma|recorded|closed"},                          \
    [ST_FLAG_RATE] = {"--rate", "LIST"}, [ST_FLAG_BURSTINESS] = {"--burstiness", "CV"},            \
    [ST_FLAG_SEED] = {"--seed", "N"}, [ST_FLAG_TTFT_MS] = {"--ttft-ms", "MS"},                     \
    [ST_FLAG_TPOT_MS] = {"--tpot-ms", "MS"}

#define ST_WORKLOAD_HELP                                                                           \
    "  --trace FILE     lengths from Azure's CSV, Mooncake's JSONL or ShareGPT's JSON\n"           \
    "  --prompt-tokens N, --output-tokens N\n"                                                     \
    "                   fixed lengths instead (512 and 128)\n"                                     \
    "  --requests N     how many in each run\n"                                                    \
    "  --max-context N  pass over the trace's requests that are longer\n"                          \
    "  --tokenizer MODEL  measures a trace's text\n"                                               \
    "  --rate LIST      requests a second, one run for each: 5,10,20\n"                            \
    "  --arrivals KIND  poisson, gamma, recorded (the trace's times) or closed\n"                  \
    "  --burstiness CV  gamma gaps' deviation over their mean (2); Poisson's is 1\n"               \
    "  --seed N         fixes the lengths and the arrivals (1)\n"                                  \
    "  --ttft-ms MS, --tpot-ms MS\n"                                                               \
    "                   the objectives\n"

typedef enum {
    ST_ARRIVALS_POISSON,
    ST_ARRIVALS_GAMMA,
    ST_ARRIVALS_RECORDED,
    ST_ARRIVALS_CLOSED,
    ST_ARRIVALS_AUTO, /* recorded if the trace has times, and otherwise closed */
} st_arrivals;

extern const char *const ST_ARRIVAL_NAMES[ST_ARRIVALS_AUTO];

enum { ST_MAX_LEVELS = 64 };

typedef struct {
    double values[ST_MAX_LEVELS];
    uint32_t count;
} st_levels;

typedef struct {
    const char *trace, *tokenizer;         /* may be NULL */
    uint32_t prompt_tokens, output_tokens; /* without a trace */
    uint32_t requests, max_context;        /* 0 if not stated */
    st_arrivals arrivals;
    st_levels rates;
    double burstiness;
    uint64_t seed;
    double ttft_s, tpot_s; /* INFINITY if not stated */
} st_workload_options;

/* A command's flags and what it was given. Each reader leaves `out` alone if its flag is absent. */
typedef struct {
    const st_flag *flags;
    const st_arguments *given;
    st_error *error;
} st_flag_reader;

bool st_read_count_flag(st_flag_reader reader, size_t id, uint32_t most, uint32_t *out);
bool st_read_positive_flag(st_flag_reader reader, size_t id, double *out);
bool st_read_levels_flag(st_flag_reader reader, size_t id, st_levels *out);
bool st_read_choice_flag(st_flag_reader reader, size_t id, const char *const *names, size_t count,
                         int *out);
/* Fails if both were given. */
bool st_refuse_flag_pair(st_flag_reader reader, size_t id, size_t other);

bool st_workload_options_read(st_workload_options *options, st_flag_reader reader);
