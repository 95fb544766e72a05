/* Worker threads that claim tasks from a counter.
 *
 * A decoder pass is some fifty calls of tens of microseconds each, on cores shared with the transport.
 * OpenMP's barrier makes every call wait for every thread, even one that the system has descheduled. Here the
 * caller waits only for tasks that were claimed, and does the rest itself. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <time.h>

#include "simd.h"

#define SPIN_NS 500000 /* longer than the Python between two passes, so no worker sleeps while decoding */

typedef struct {
    pthread_mutex_t job_lock, sleep_lock;
    pthread_cond_t wake;
    Task *task;
    const void *context;
    long num_tasks, num_workers;
    atomic_long unclaimed, unfinished, active_workers, sleepers, next_id;
} Pool;

/* The calling thread's pool. There is one for each niceness, since a worker inherits its creator's. */
static Pool *own_pool(void) {
    static Pool pools[41] = {
        [0 ... 40] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}};
    static _Thread_local Pool *pool;
    if (!pool) pool = &pools[20 + getpriority(PRIO_PROCESS, 0)];
    return pool;
}

/* The job cannot end while a claimed task is unfinished, so its description is safe to read after a claim. */
static int run_one(Pool *pool) {
    long left = pool->unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {}
    if (left <= 0) return 0;
    pool->task(pool->context, pool->num_tasks - left);
    pool->unfinished--;
    return 1;
}

static void spin_wait(unsigned *spins) {
    if (++*spins % 64) _mm_pause();
    else sched_yield();
}

static long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

static void *worker(void *argument) {
    Pool *pool = argument;
    long id = pool->next_id++;
    for (unsigned spins = 0;;) {
        for (long last_busy = now(); now() - last_busy < SPIN_NS;) {
            if (id < pool->active_workers && run_one(pool)) last_busy = now();
            else spin_wait(&spins);
        }
        pthread_mutex_lock(&pool->sleep_lock);
        pool->sleepers++;
        while (pool->unclaimed <= 0 || id >= pool->active_workers)
            pthread_cond_wait(&pool->wake, &pool->sleep_lock);
        pool->sleepers--;
        pthread_mutex_unlock(&pool->sleep_lock);
    }
    return NULL;
}

void parallel_for(Task *task, const void *context, long count, int threads) {
    Pool *pool = own_pool();
    if (count < 2 || threads < 2 || pthread_mutex_trylock(&pool->job_lock)) {
        for (long i = 0; i < count; i++) task(context, i);
        return;
    }
    pthread_t thread;
    while (pool->num_workers < threads - 1 && !pthread_create(&thread, NULL, worker, pool))
        pthread_detach(thread), pool->num_workers++;
    pool->task = task, pool->context = context, pool->num_tasks = count;
    pool->active_workers = threads - 1;
    pool->unfinished = count;
    pool->unclaimed = count; /* last: this publishes the job */
    if (pool->sleepers > pool->num_workers - pool->active_workers) {
        pthread_mutex_lock(&pool->sleep_lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->sleep_lock);
    }
    while (run_one(pool)) {}
    for (unsigned spins = 0; pool->unfinished;) spin_wait(&spins);
    pthread_mutex_unlock(&pool->job_lock);
}
