/* Worker threads that claim tasks from a counter.
 *
 * A decoder pass is some fifty calls of tens of microseconds each, on cores shared with the transport.
 * OpenMP's barrier makes every call wait for every thread, even one that the system has put aside. Here the
 * caller waits only for tasks that were claimed, and does the rest itself. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "simd.h"

#define AWAKE_NS 500000 /* longer than the Python between two passes, so that workers stay warm while decoding */

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, rest = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static Task *current;
static const void *current_context;
static long total, started;
static atomic_long unclaimed, unfinished, wanted, sleepers;

/* The job cannot end while a claimed task is unfinished, so its description is safe to read after a claim. */
static int run_one(void) {
    long left = unclaimed;
    while (left > 0 && !atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {}
    if (left <= 0) return 0;
    current(current_context, total - left);
    unfinished--;
    return 1;
}

static void relax(unsigned *spins) {
    if (++*spins % 64) _mm_pause();
    else sched_yield();
}

static long now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

static void *work(void *argument) {
    long id = (long)argument;
    for (unsigned spins = 0;;) {
        for (long busy = now(); now() - busy < AWAKE_NS;) {
            if (id < wanted && run_one()) busy = now();
            else relax(&spins);
        }
        pthread_mutex_lock(&rest);
        sleepers++;
        while (unclaimed <= 0 || id >= wanted) pthread_cond_wait(&wake, &rest);
        sleepers--;
        pthread_mutex_unlock(&rest);
    }
    return NULL;
}

void parallel(Task *task, const void *context, long count, int threads) {
    if (count < 2 || threads < 2 || pthread_mutex_trylock(&caller)) {
        for (long i = 0; i < count; i++) task(context, i);
        return;
    }
    for (pthread_t thread; started < threads - 1 && !pthread_create(&thread, NULL, work, (void *)started); started++)
        pthread_detach(thread);
    current = task, current_context = context, total = count;
    wanted = threads - 1;
    unfinished = count;
    unclaimed = count; /* last: this publishes the job */
    if (sleepers > started - wanted) {
        pthread_mutex_lock(&rest);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&rest);
    }
    while (run_one()) {}
    for (unsigned spins = 0; unfinished;) relax(&spins);
    pthread_mutex_unlock(&caller);
}
