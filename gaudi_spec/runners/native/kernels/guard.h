/* Reading a mapped file past its end raises SIGBUS, which ends the process without a word. While a range is guarded,
   such a read turns the range into zeros instead, so that the kernels finish and Python can say what happened. */
#pragma once

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "plan.h"

static struct {
    char *start;
    size_t bytes;
    atomic_int faulted;
    struct sigaction before;
} guarded;

static void on_bus_error(int number, siginfo_t *fault, void *context) {
    (void)context;
    int ours = (uintptr_t)fault->si_addr - (uintptr_t)guarded.start < guarded.bytes;
    if (ours && mmap(guarded.start, guarded.bytes, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED)
        guarded.faulted = 1;
    else sigaction(number, &guarded.before, NULL); /* the read is repeated, and meets the usual handler */
}

/* `start` is that of a mapping. One range is guarded at a time. */
EXPORT void guard(char *start, size_t bytes) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, before;
    guarded.start = start;
    guarded.bytes = bytes;
    guarded.faulted = 0;
    sigaction(SIGBUS, &action, &before);
    if (before.sa_sigaction != on_bus_error) guarded.before = before;
}

/* Returns whether the range has become zeros. */
EXPORT int unguard(void) {
    sigaction(SIGBUS, &guarded.before, NULL);
    return guarded.faulted;
}
