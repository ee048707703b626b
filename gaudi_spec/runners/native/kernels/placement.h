/* Keeps threads on their cores, and moves pages between NUMA nodes. placement.py decides; only Linux can. */
#pragma once

#include "pool.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>

/* The caller is not pinned, since whatever it starts would inherit that. One core is left for it. */
static struct {
    int cores, vacant; /* 0 cores while nothing is pinned */
    int core_of[CPU_SETSIZE], thread_on[MAX_THREADS];
} seats;

static void seat(int thread, int core) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (seats.core_of[cpu] == core) CPU_SET(cpu, &cpus);
    pthread_setaffinity_np(pool.workers[thread].handle, sizeof cpus, &cpus); /* if it is refused, the thread roams */
    seats.thread_on[core] = thread;
}

static void forget_seats(void) { seats.cores = 0; }

__attribute__((constructor)) static void unseat_children(void) { pthread_atfork(NULL, NULL, forget_seats); }

/* Gives each core but one a worker. `core_of` has the core of each of `cpus` logical CPUs, or -1. */
EXPORT void pin(const int32_t *core_of, int cpus, int cores) {
    if (cpus > CPU_SETSIZE || start_workers(cores) < cores) return;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) seats.core_of[cpu] = cpu < cpus ? core_of[cpu] : -1;
    for (int core = 1; core < cores; core++) seat(core, core);
    seats.cores = cores, seats.vacant = 0;
}

/* If the system has put the caller on a worker's core, that worker moves to the vacant one. */
static void make_way(void) {
    int cpu = seats.cores ? sched_getcpu() : -1, core = cpu >= 0 && cpu < CPU_SETSIZE ? seats.core_of[cpu] : -1;
    if (core < 0 || core == seats.vacant) return;
    seat(seats.thread_on[core], seats.vacant);
    seats.vacant = core;
}

/* Returns whether the system allows it. `status` gets each page's node, or a negative error. */
EXPORT int move_to_nodes(void **pages, const int32_t *nodes, int32_t *status, int count) {
    enum { THIS_PROCESS = 0, UNSHARED_PAGES = 2 /* MPOL_MF_MOVE */ };
    return syscall(SYS_move_pages, THIS_PROCESS, (unsigned long)count, pages, nodes, status, UNSHARED_PAGES) >= 0;
}
#else
static void make_way(void) {}
#endif
