/* Criterion forks for each test while a thread of its own may be allocating, and the child
 * allocates before it execs. gcc's AddressSanitizer does not guard its locks across a fork, so that
 * child would wait for ever. Linked into every suite, this forks only when the others sleep. */
#include <dirent.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_WAIT_MS = 2000 };

static bool is_asleep(const char *thread) {
    char path[300], status[512] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/stat", thread);
    FILE *file = fopen(path, "re");
    if (!file)
        return true;
    const char *after_name = fgets(status, sizeof status, file) ? strrchr(status, ')') : NULL;
    fclose(file);
    return !after_name || after_name[2] == 'S';
}

static bool others_are_asleep(void) {
    DIR *threads = opendir("/proc/self/task");
    if (!threads)
        return true;
    bool asleep = true;
    for (struct dirent *entry; asleep && (entry = readdir(threads));) {
        long id = strtol(entry->d_name, NULL, 10);
        asleep = id == 0 || id == gettid() || is_asleep(entry->d_name);
    }
    closedir(threads);
    return asleep;
}

static void wait_for_others(void) {
    for (int waited_ms = 0; waited_ms < MOST_WAIT_MS && !others_are_asleep(); waited_ms++)
        usleep(1000);
}

__attribute__((constructor)) static void guard_forks(void) {
    pthread_atfork(wait_for_others, NULL, NULL);
}
