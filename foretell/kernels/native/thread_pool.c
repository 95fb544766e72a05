/* Worker threads that claim tasks from a counter.
 *
 * A decoder pass is some fifty calls of tens of microseconds each, on cores shared with the transport.
 * OpenMP's barrier makes every call wait for every thread, even one that the system has descheduled. Here the
 * caller waits only for tasks that were claimed, and does the rest itself. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

#define SPIN_NS 500000 /* longer than the Python between two passes, so no worker sleeps while decoding */

static pthread_mutex_t job_lock = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static Task *current_task;
static const void *current_context;
static long num_tasks, num_workers;
static atomic_long unclaimed, unfinished, active_workers, sleepers;

/* The job cannot end while a claimed task is unfinished, so its description is safe to read after a claim. */
static int run_one(void) {
    long left = unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {}
    if (left <= 0) return 0;
    current_task(current_context, num_tasks - left);
    unfinished--;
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
    long id = (long)argument;
    for (unsigned spins = 0;;) {
        for (long last_busy = now(); now() - last_busy < SPIN_NS;) {
            if (id < active_workers && run_one()) last_busy = now();
            else spin_wait(&spins);
        }
        pthread_mutex_lock(&sleep_lock);
        sleepers++;
        while (unclaimed <= 0 || id >= active_workers) pthread_cond_wait(&wake, &sleep_lock);
        sleepers--;
        pthread_mutex_unlock(&sleep_lock);
    }
    return NULL;
}

void parallel_for(Task *task, const void *context, long count, int threads) {
    if (count < 2 || threads < 2 || pthread_mutex_trylock(&job_lock)) {
        for (long i = 0; i < count; i++) task(context, i);
        return;
    }
    pthread_t thread;
    while (num_workers < threads - 1 && !pthread_create(&thread, NULL, worker, (void *)num_workers))
        pthread_detach(thread), num_workers++;
    current_task = task, current_context = context, num_tasks = count;
    active_workers = threads - 1;
    unfinished = count;
    unclaimed = count; /* last: this publishes the job */
    if (sleepers > num_workers - active_workers) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&sleep_lock);
    }
    while (run_one()) {}
    for (unsigned spins = 0; unfinished;) spin_wait(&spins);
    pthread_mutex_unlock(&job_lock);
}
