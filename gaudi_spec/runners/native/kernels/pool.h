/* The process's one pool of threads. Python lets one caller in at a time.

   There is no barrier. Each thread has a range of the items, takes it piece by piece and then helps with the others',
   so the caller waits only for pieces already begun: a worker that is asleep or has lost its core holds nobody up. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "plan.h"

enum { MAX_THREADS = 1024, SPINS_PER_GLANCE = 64, PIECES_WORTH_SHARING = 4, STACK_BYTES = 4 << 20 };

/* Seconds. A thread that yields a shared core loses it for milliseconds, so it first outwaits the usual gaps. */
#define PIECE_WAIT 2e-4 /* for another thread's last piece */
#define STEP_WAIT 5e-4  /* for Python's work between two steps */
#define SLEEP_AFTER 2e-3

typedef void Work(const void *context, int begin, int end);

typedef struct {
    _Alignas(128) _Atomic uint64_t range; /* end << 32 | next */
    atomic_int asleep;
    pthread_cond_t wake_up;
} Worker;

static struct {
    Worker workers[MAX_THREADS];        /* the first is the caller's */
    _Alignas(128) atomic_uint jobs; /* counts them, so that a worker notices a new one */
    atomic_int threads, piece;
    Work *work; /* read only while holding a piece, which keeps the job from ending */
    const void *context;
    _Alignas(128) atomic_int unfinished;
    _Alignas(128) int started; /* threads, the caller aside */
} pool;

static pthread_mutex_t sleep_mutex = PTHREAD_MUTEX_INITIALIZER;

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

typedef struct {
    unsigned spins;
    double since;
} Wait;

/* One turn of a busy wait, which yields the core after `patience` seconds. Now and then it returns the time waited. */
static double spin(Wait *wait, double patience) {
    relax();
    if (++wait->spins % SPINS_PER_GLANCE) return 0;
    double now = seconds();
    if (!wait->since) wait->since = now;
    if (now - wait->since > patience) sched_yield();
    return now - wait->since;
}

static void take_pieces(int thread) {
    int threads = pool.threads, finished = 0;
    for (int i = 0; i < threads; i++) {
        Worker *worker = &pool.workers[(thread + i) % threads];
        for (uint64_t range; range = worker->range, (uint32_t)range < range >> 32;) {
            int begin = (uint32_t)range, size = min(pool.piece, (int)(range >> 32) - begin);
            if (atomic_compare_exchange_weak(&worker->range, &range, range + size)) {
                pool.work(pool.context, begin, begin + size);
                finished += size;
            }
        }
    }
    if (finished) pool.unfinished -= finished;
}

static void sleep_until_job(Worker *worker, unsigned seen) {
    pthread_mutex_lock(&sleep_mutex);
    worker->asleep = 1;
    while (worker->asleep && pool.jobs == seen) pthread_cond_wait(&worker->wake_up, &sleep_mutex);
    worker->asleep = 0;
    pthread_mutex_unlock(&sleep_mutex);
}

static void wake(Worker *worker) {
    pthread_mutex_lock(&sleep_mutex);
    worker->asleep = 0;
    pthread_mutex_unlock(&sleep_mutex);
    pthread_cond_signal(&worker->wake_up);
}

static void *serve(void *own) {
    int thread = (int)((Worker *)own - pool.workers);
    Wait wait = {0};
    for (unsigned seen = 0;;) {
        unsigned jobs = pool.jobs;
        if (jobs != seen && thread < pool.threads) {
            take_pieces(thread);
            wait = (Wait){0};
        } else if (spin(&wait, STEP_WAIT) > SLEEP_AFTER) {
            sleep_until_job(own, jobs);
        }
        seen = jobs;
    }
    return NULL;
}

/* A forked child has none of the workers, and starts its own. */
static void forget_workers(void) {
    pool.started = 0;
    pthread_mutex_init(&sleep_mutex, NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

/* Returns how many threads there are to use, which is fewer if the system refuses more. */
static int start_workers(int threads) {
    if (pool.started + 1 >= threads) return threads;
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, STACK_BYTES); /* some systems' default is too small for packing */
    pthread_attr_setdetachstate(&settings, PTHREAD_CREATE_DETACHED);
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* see guard.h */
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for Python's threads */
    while (pool.started + 1 < min(threads, MAX_THREADS)) {
        Worker *worker = &pool.workers[pool.started + 1];
        pthread_t thread;
        worker->asleep = 0;
        pthread_cond_init(&worker->wake_up, NULL);
        if (pthread_create(&thread, &settings, serve, worker)) break;
        pool.started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&settings);
    return pool.started + 1;
}

/* Do `items` items of work, in pieces of `piece`, on up to `threads` threads. */
static void share(Work *work, const void *context, int items, int piece, int threads) {
    if (threads == 1 || items < 2 || items <= piece) {
        work(context, 0, items);
        return;
    }
    threads = min(start_workers(threads), items);
    pool.work = work;
    pool.context = context;
    atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
    atomic_store_explicit(&pool.piece, piece, memory_order_relaxed);
    atomic_store_explicit(&pool.unfinished, items, memory_order_relaxed);
    for (uint64_t i = 0; i < (uint64_t)threads; i++) {
        uint64_t range = (i + 1) * items / threads << 32 | i * items / threads;
        atomic_store_explicit(&pool.workers[i].range, range, memory_order_release);
    }
    pool.jobs++;
    for (int i = 1; i < threads; i++)
        if (pool.workers[i].asleep) wake(&pool.workers[i]);
    take_pieces(0);
    for (Wait wait = {0}; pool.unfinished;) spin(&wait, PIECE_WAIT);
}

/* Share an operation's items, each of which costs about `cost` multiplications. */
static void share_call(Work *work, const void *context, const Pass *pass, int items, int64_t cost) {
    int worthwhile = items * cost >= (int64_t)PIECES_WORTH_SHARING * pass->grain;
    share(work, context, items, (int)((pass->grain + cost - 1) / cost), worthwhile ? pass->threads : 1);
}
