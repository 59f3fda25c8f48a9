#include "base/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/memory.h"

/* The rest of the first line of `folder`/`name` that starts with `prefix`. */
static bool read_line(const char *folder, const char *name, const char *prefix,
                      char rest[PATH_MAX]) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool found = false;
    size_t skip = strlen(prefix);
    while (!found && fgets(rest, PATH_MAX, file))
        found = strncmp(rest, prefix, skip) == 0;
    fclose(file);
    if (found) {
        rest[strcspn(rest, "\n")] = '\0';
        memmove(rest, rest + skip, strlen(rest + skip) + 1);
    }
    return found;
}

/* `otherwise` stands for a missing file too, and for "max" and -1, which mean no limit. */
static uint64_t read_number(const char *folder, const char *name, const char *prefix,
                            uint64_t otherwise) {
    char text[PATH_MAX], *end;
    if (!read_line(folder, name, prefix, text))
        return otherwise;
    long long number = strtoll(text, &end, 10);
    return end == text || number < 0 ? otherwise : (uint64_t)number;
}

/* Visits the process's version 2 control group and each one above it. */
static void visit_groups(void (*visit)(const char *folder, void *limits), void *limits) {
    static const char ROOT[] = "/sys/fs/cgroup";
    char group[PATH_MAX], folder[sizeof ROOT + PATH_MAX];
    if (!read_line("/proc/self", "cgroup", "0::", group))
        return;
    for (char *cut = group + strlen(group); cut; cut = strrchr(group, '/')) {
        *cut = '\0';
        snprintf(folder, sizeof folder, "%s%s", ROOT, group);
        visit(folder, limits);
    }
}

static void limit_memory(st_machine_memory *memory, const char *folder, const char *limit_name,
                         const char *usage_name) {
    uint64_t limit = read_number(folder, limit_name, "", UINT64_MAX);
    if (limit == UINT64_MAX)
        return;
    uint64_t used = read_number(folder, usage_name, "", 0);
    uint64_t files = read_number(folder, "memory.stat", "inactive_file ", 0) +
                     read_number(folder, "memory.stat", "active_file ", 0);
    used -= ST_MIN(used, files);
    uint64_t left = limit - ST_MIN(limit, used);
    memory->total_bytes = ST_MIN(memory->total_bytes, limit);
    memory->free_bytes = ST_MIN(memory->free_bytes, left);
}

static void limit_memory_by_group(const char *folder, void *memory) {
    limit_memory(memory, folder, "memory.max", "memory.current");
}

st_machine_memory st_machine_read_memory(void) {
    uint64_t total = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t free_kib = read_number("/proc", "meminfo", "MemAvailable:", total / 1024);
    st_machine_memory memory = {total, free_kib * 1024};
    visit_groups(limit_memory_by_group, &memory);
    limit_memory(&memory, "/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                 "memory.usage_in_bytes");
    return memory;
}

static void limit_processors(uint32_t *processors, uint64_t quota, uint64_t period) {
    if (quota > 0 && period > 0 && ST_CEIL_DIV(quota, period) < *processors)
        *processors = (uint32_t)ST_CEIL_DIV(quota, period);
}

static void limit_processors_by_group(const char *folder, void *processors) {
    char text[PATH_MAX], *period;
    if (!read_line(folder, "cpu.max", "", text))
        return;
    uint64_t quota = strtoull(text, &period, 10);
    limit_processors(processors, quota, strtoull(period, NULL, 10));
}

uint32_t st_machine_processors(void) {
    static const char VERSION_1[] = "/sys/fs/cgroup/cpu";
    cpu_set_t allowed;
    long online = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
    uint32_t processors = (uint32_t)ST_MAX(online, 1);
    visit_groups(limit_processors_by_group, &processors);
    limit_processors(&processors, read_number(VERSION_1, "cpu.cfs_quota_us", "", 0),
                     read_number(VERSION_1, "cpu.cfs_period_us", "", 0));
    return processors;
}

uint64_t st_machine_raise_file_limit(void) {
    struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    bool raised = setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) == 0;
    return raised ? files.rlim_max : files.rlim_cur;
}
