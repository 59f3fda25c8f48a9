/* Times chosen stages of a step on the first GPU, with no server around them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "bench/kernels/rig.h"

static const char USAGE[] =
    "usage: bench-kernels [--portable] [--shape NAME] [--ms N] STAGES:BATCH...\n"
    "Prints one JSON line a task, with the time of those stages in all layers and in one.\n"
    "  NAME    llama-3.1-8b (the default), llama-3.2-1b, qwen2.5-7b or llama-2-7b\n"
    "  STAGES  step, or some of qkv,attend,out,gated,down,logits,sample,top-p,gemms\n"
    "  BATCH   groups joined by +, decoding ones first: 32x1024 is 32 sequences decoding their\n"
    "          1,024th token, and 1x2048/512 is one whose last 512 of 2,048 are new\n";

static const rig_shape SHAPES[] = {
    {"llama-3.1-8b", ST_DTYPE_BF16, 32, 4096, 14336, 32, 8, 128, 128256, false, false},
    {"llama-3.2-1b", ST_DTYPE_BF16, 16, 2048, 8192, 32, 8, 64, 128256, false, true},
    {"qwen2.5-7b", ST_DTYPE_BF16, 28, 3584, 18944, 28, 4, 128, 152064, true, false},
    {"llama-2-7b", ST_DTYPE_FP16, 32, 4096, 11008, 32, 32, 128, 32000, false, false},
};

enum { GEMMS = STAGE_QKV | STAGE_OUT | STAGE_GATED | STAGE_DOWN | STAGE_LOGITS, MAX_GROUPS = 8 };

static const struct {
    const char *name;
    uint32_t stages;
} STAGES[] = {
    {"qkv", STAGE_QKV},       {"attend", STAGE_ATTEND},
    {"out", STAGE_OUT},       {"gated", STAGE_GATED},
    {"down", STAGE_DOWN},     {"logits", STAGE_LOGITS},
    {"sample", STAGE_SAMPLE}, {"top-p", STAGE_TOP_P},
    {"gemms", GEMMS},         {"step", GEMMS | STAGE_ATTEND | STAGE_SAMPLE},
};

__attribute__((noreturn)) static void refuse(const char *argument) {
    fprintf(stderr, "bench-kernels: cannot read \"%s\"\n%s", argument, USAGE);
    exit(2);
}

static uint32_t read_number(const char **text, const char *argument) {
    char *end;
    unsigned long value = strtoul(*text, &end, 10);
    if (value == 0 || value > 1 << 20)
        refuse(argument);
    *text = end;
    return (uint32_t)value;
}

static uint32_t read_stages(const char **text, const char *task) {
    uint32_t stages = 0;
    do {
        size_t length = strcspn(*text, ",:"), i = 0;
        while (strlen(STAGES[i].name) != length || strncmp(STAGES[i].name, *text, length) != 0)
            if (++i == ST_COUNT(STAGES))
                refuse(task);
        stages |= STAGES[i].stages;
        *text += length;
        if (**text == '\0')
            refuse(task);
    } while (*(*text)++ == ',');
    return stages;
}

static rig_group read_group(const char **text, const char *task) {
    rig_group group = {.count = read_number(text, task), .rows = 1};
    if (*(*text)++ != 'x')
        refuse(task);
    group.length = read_number(text, task);
    if (**text == '/') {
        ++*text;
        group.rows = read_number(text, task);
    }
    if (group.rows > group.length || (**text != '+' && **text != '\0'))
        refuse(task);
    return group;
}

static void run_task(rig *r, const rig_shape *shape, const char *task, double run_ms) {
    const char *text = task;
    uint32_t stages = read_stages(&text, task), count = 0;
    rig_group groups[MAX_GROUPS];
    do {
        if (count == MAX_GROUPS)
            refuse(task);
        groups[count++] = read_group(&text, task);
    } while (*text++ == '+');
    double ms = rig_time_ms(r, stages, groups, count, run_ms);
    printf("{\"task\": \"%s\", \"ms\": %.4f, \"layer_us\": %.2f}\n", task, ms,
           ms * 1e3 / shape->layers);
    fflush(stdout);
}

static const rig_shape *find_shape(const char *name) {
    for (size_t i = 0; i < ST_COUNT(SHAPES); i++)
        if (strcmp(SHAPES[i].name, name) == 0)
            return &SHAPES[i];
    refuse(name);
}

int main(int argc, char **argv) {
    const rig_shape *shape = &SHAPES[0];
    bool portable = false;
    double run_ms = 300;
    int i = 1;
    for (; i < argc && argv[i][0] == '-'; i++) {
        const char *flag = argv[i], *value = argv[i + 1];
        if (strcmp(flag, "--portable") == 0)
            portable = true;
        else if (strcmp(flag, "--shape") == 0 && ++i < argc)
            shape = find_shape(value);
        else if (strcmp(flag, "--ms") == 0 && ++i < argc)
            run_ms = read_number(&value, flag);
        else
            refuse(flag);
    }
    if (i == argc) {
        fputs(USAGE, stderr);
        return 2;
    }
    rig *r = rig_create(shape, portable);
    for (; i < argc; i++)
        run_task(r, shape, argv[i], run_ms);
    rig_free(r);
    return 0;
}
