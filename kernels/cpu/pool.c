/* A job ends when its tasks have, not when every thread has seen it, so a thread that the system
 * has put aside holds nobody up. */
#include "kernels/cpu/pool.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

/* Longer than the pause between two operations of a step; waking a thread costs about as much. */
static const double SPIN_S = 50e-6;

typedef struct {
    st_cpu_pool *pool;
    pthread_t thread;
    uint32_t index;
} member;

struct st_cpu_pool {
    /* Read only by a thread that holds a task, so they cannot change under it. */
    st_cpu_task_fn *run;
    const void *job;
    uint32_t tasks;

    atomic_uint unclaimed, unfinished;
    atomic_uint asleep;
    atomic_bool caller_asleep, closing;
    pthread_mutex_t lock;
    pthread_cond_t posted, ended;
    member *members;
    uint32_t member_count;
};

static bool has_work(st_cpu_pool *pool) {
    return pool->unclaimed > 0 || pool->closing;
}

static bool has_ended(st_cpu_pool *pool) {
    return pool->unfinished == 0;
}

static bool spin_until(st_cpu_pool *pool, bool (*ready)(st_cpu_pool *)) {
    double deadline_s = st_clock_monotonic_s() + SPIN_S;
    while (!ready(pool))
        if (st_clock_monotonic_s() > deadline_s)
            return false;
    return true;
}

static void wake(st_cpu_pool *pool, pthread_cond_t *condition) {
    /* Passing through the lock keeps this from falling between a sleeper's check and its wait. */
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(condition);
}

static void take_tasks(st_cpu_pool *pool, uint32_t thread) {
    unsigned left = pool->unclaimed;
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1))
            continue;
        pool->run(pool->job, pool->tasks - left, thread);
        if (--pool->unfinished == 0 && pool->caller_asleep)
            wake(pool, &pool->ended);
        left = pool->unclaimed;
    }
}

static void *serve(void *argument) {
    const member *self = argument;
    st_cpu_pool *pool = self->pool;
    while (!pool->closing) {
        take_tasks(pool, self->index);
        if (spin_until(pool, has_work))
            continue;
        pthread_mutex_lock(&pool->lock);
        pool->asleep++;
        while (!has_work(pool))
            pthread_cond_wait(&pool->posted, &pool->lock);
        pool->asleep--;
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

void st_cpu_pool_run(st_cpu_pool *pool, st_cpu_task_fn *run, const void *job, uint32_t tasks) {
    if (tasks <= 1 || pool->member_count == 0) {
        for (uint32_t task = 0; task < tasks; task++)
            run(job, task, 0);
        return;
    }
    pool->run = run;
    pool->job = job;
    pool->tasks = tasks;
    pool->unfinished = tasks;
    pool->unclaimed = tasks;
    if (pool->asleep > 0)
        wake(pool, &pool->posted);
    take_tasks(pool, 0);
    if (spin_until(pool, has_ended))
        return;
    pthread_mutex_lock(&pool->lock);
    pool->caller_asleep = true;
    while (!has_ended(pool))
        pthread_cond_wait(&pool->ended, &pool->lock);
    pool->caller_asleep = false;
    pthread_mutex_unlock(&pool->lock);
}

bool st_cpu_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                         st_error *error) {
    static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < ST_COUNT(FAULTS); i++)
        sigdelset(&blocked, FAULTS[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    int status = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status != 0)
        return st_fail(error, "cannot start a thread: %s; raise the limit on processes (ulimit -u)",
                       strerror(status));
    pthread_setname_np(*thread, name);
    return true;
}

st_cpu_pool *st_cpu_pool_create(uint32_t threads, st_error *error) {
    st_cpu_pool *pool = st_alloc(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    pthread_cond_init(&pool->ended, NULL);
    pool->members = st_alloc(threads, sizeof *pool->members);
    for (uint32_t index = 1; index < threads; index++) {
        member *next = &pool->members[pool->member_count];
        *next = (member){.pool = pool, .index = index};
        if (!st_cpu_thread_start(&next->thread, "cpu-pool", serve, next, error)) {
            st_cpu_pool_free(pool);
            return NULL;
        }
        pool->member_count++;
    }
    return pool;
}

void st_cpu_pool_free(st_cpu_pool *pool) {
    if (!pool)
        return;
    pool->closing = true;
    wake(pool, &pool->posted);
    for (uint32_t i = 0; i < pool->member_count; i++)
        pthread_join(pool->members[i].thread, NULL);
    pthread_cond_destroy(&pool->ended);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool->members);
    free(pool);
}
