/* The process's one pool of threads. Python lets one caller in at a time.

   There is no barrier. Each thread has a range of the items, takes it piece by piece and then helps with others',
   so the caller waits only for pieces already begun: a worker that is asleep or has lost its core holds nobody up.

   What a job costs a thread does not grow with their number. The caller writes one line of memory, from which each
   works out the ranges. A worker looks at a few ranges beside its own, reports to a counter that it shares with a few
   others, and wakes at most two more. Only the caller goes through all the ranges, while it has to wait anyway. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "plan.h"

enum {
    MAX_THREADS = 1024,
    CLUSTER = 8,       /* ranges that share a counter */
    VAIN_LOOKS = 3,    /* at others' ranges in a row, after which a worker gives up */
    ONE_JOB = 1 << 20, /* in a job's number, whose lower bits count the pieces of a range */
    MOST_PIECES = 8,   /* in one claim */
    SPINS_PER_GLANCE = 64,
    PIECES_WORTH_SHARING = 4,
    STACK_BYTES = 4 << 20,
};

/* Seconds. A thread that yields a shared core loses it for milliseconds, so it first outwaits the usual gaps. */
#define PIECE_WAIT 2e-4 /* for another thread's last piece */
#define STEP_WAIT 5e-4  /* for Python's work between two steps */
#define SLEEP_AFTER 2e-3

typedef void Work(const void *context, int begin, int end);

typedef struct {
    _Alignas(128) _Atomic uint64_t claim; /* a job's number, plus how many pieces of this range have been taken */
    _Alignas(128) atomic_int asleep;
    pthread_mutex_t mutex;
    pthread_cond_t wake_up;
    pthread_t handle;
} Worker;

typedef struct {
    uint64_t number;
    int items, piece, threads;
} Job;

/* Of the jobs that were shared, since Python last asked. */
typedef struct {
    int64_t joins, fewest_pieces;
} Tally;

static struct {
    Worker workers[MAX_THREADS]; /* the first is the caller's */
    struct {
        _Alignas(128) atomic_int finished; /* items. A cluster that is done passes its own on to the first */
    } clusters[MAX_THREADS / CLUSTER];
    _Alignas(128) _Atomic uint64_t number; /* of the latest job; 0 while the next is being written */
    atomic_int items, piece, threads;
    Work *work; /* read only while holding a piece, which keeps the job from ending */
    const void *context;
    _Alignas(128) int started; /* threads, the caller aside */
    uint64_t last_number;
    Tally tally;
} pool;

#define ACQUIRE(field) atomic_load_explicit(&(field), memory_order_acquire)
#define RELEASE(field, value) atomic_store_explicit(&(field), value, memory_order_release)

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

INLINE int range_start(Job job, int thread) {
    return (int)((int64_t)min(thread, job.threads) * job.items / job.threads);
}

static void report(Job job, int owner, int finished) {
    int first = owner / CLUSTER * CLUSTER, whole = range_start(job, first + CLUSTER) - range_start(job, first);
    atomic_int *counter = &pool.clusters[owner / CLUSTER].finished;
    if (atomic_fetch_add(counter, finished) + finished == whole && first) {
        RELEASE(*counter, 0);
        pool.clusters[0].finished += whole;
    }
}

/* Does what is left of a range, and returns how many items that was. The job may be long over. */
static int take_range(Job job, int owner) {
    _Atomic uint64_t *claim = &pool.workers[owner].claim;
    int first = range_start(job, owner), end = range_start(job, owner + 1), finished = 0;
    for (;;) {
        uint64_t seen = *claim;
        int64_t taken = (int64_t)(seen - job.number); /* negative if the claim is an earlier job's */
        if (taken < 0) taken = 0;
        if (taken >= ONE_JOB || first + taken * job.piece >= end) break;
        /* A claim waits for the thread's stores, so it is for several pieces while many are left. */
        int begin = first + (int)taken * job.piece, pieces = min((end - begin) / job.piece / 4 + 1, MOST_PIECES);
        if (!atomic_compare_exchange_weak(claim, &seen, job.number + taken + pieces)) continue;
        int size = min(pieces * job.piece, end - begin);
        pool.work(pool.context, begin, begin + size);
        finished += size;
    }
    if (finished) report(job, owner, finished);
    return finished;
}

static void sleep_until_job(Worker *worker, uint64_t seen) {
    pthread_mutex_lock(&worker->mutex);
    worker->asleep = 1;
    while (worker->asleep && pool.number == seen) pthread_cond_wait(&worker->wake_up, &worker->mutex);
    worker->asleep = 0;
    pthread_mutex_unlock(&worker->mutex);
}

static void wake_next(Job job, int thread) {
    for (int next = 2 * thread + 1; next < min(2 * thread + 3, job.threads); next++) {
        Worker *worker = &pool.workers[next];
        if (!worker->asleep) continue;
        pthread_mutex_lock(&worker->mutex);
        worker->asleep = 0;
        pthread_mutex_unlock(&worker->mutex);
        pthread_cond_signal(&worker->wake_up);
    }
}

static void *serve(void *own) {
    int thread = (int)((Worker *)own - pool.workers);
    Wait wait = {0};
    for (uint64_t seen = 0;;) {
        Job job = {.number = pool.number};
        if (job.number && job.number != seen) {
            job.items = ACQUIRE(pool.items), job.piece = ACQUIRE(pool.piece), job.threads = ACQUIRE(pool.threads);
            if (pool.number != job.number) continue; /* those may be the next job's */
            seen = job.number;
        }
        if (thread < job.threads) {
            wake_next(job, thread);
            take_range(job, thread);
            for (int i = 1, vain = 0; i < job.threads && vain < VAIN_LOOKS; i++)
                vain = take_range(job, (thread + i) % job.threads) ? 0 : vain + 1;
            wait = (Wait){0};
        } else if (spin(&wait, STEP_WAIT) > SLEEP_AFTER) {
            sleep_until_job(own, seen);
        }
    }
    return NULL;
}

/* A forked child has none of the workers, and starts its own. */
static void forget_workers(void) { pool.started = 0; }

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
        worker->asleep = 0;
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->wake_up, NULL);
        if (pthread_create(&worker->handle, &settings, serve, worker)) break;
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
    piece = max(piece, items / (ONE_JOB / 2) + 1);
    int pieces = divide_up(items, piece);
    Job job = {pool.last_number += ONE_JOB, items, piece, min(start_workers(threads), pieces)};
    if (!pool.tally.joins++ || pieces < pool.tally.fewest_pieces) pool.tally.fewest_pieces = pieces;

    atomic_int *finished = &pool.clusters[0].finished;
    RELEASE(*finished, 0);
    RELEASE(pool.number, 0);
    pool.work = work, pool.context = context;
    RELEASE(pool.items, job.items), RELEASE(pool.piece, job.piece), RELEASE(pool.threads, job.threads);
    pool.number = job.number;
    wake_next(job, 0);
    take_range(job, 0);
    for (int owner = job.threads - 1; owner && *finished < items; owner--) take_range(job, owner);
    for (Wait wait = {0}; *finished < items;) spin(&wait, PIECE_WAIT);
}

/* Share an operation's items, each of which costs about `cost` multiplications. */
static void share_call(Work *work, const void *context, const Pass *pass, int items, int64_t cost) {
    int worthwhile = items * cost >= (int64_t)PIECES_WORTH_SHARING * pass->grain;
    share(work, context, items, (int)((pass->grain + cost - 1) / cost), worthwhile ? pass->threads : 1);
}

EXPORT void take_tally(Tally *to) {
    *to = pool.tally;
    pool.tally = (Tally){0};
}
