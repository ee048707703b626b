/* Multiplies and adds in registers alone, as fast as the processor can: the bound of a wide window. */
#pragma once

#include "pool.h"
#include "vector.h"

enum { CHAINS = 14 /* hide any latency, and fit 16 registers */, TURNS = 1 << 14 };

typedef struct {
    int quantized;
    uint32_t seed;
    _Atomic uint32_t *checksum;
} Peak;

INLINE uint32_t run_chains(int quantized, uint32_t seed) {
    vu sums[CHAINS], fixed = splat_bits(seed);
    UNROLLED (int i = 0; i < CHAINS; i++) sums[i] = fixed + i;
    for (int turn = 0; turn < TURNS; turn++) {
        UNROLLED (int i = 0; i < CHAINS; i++) {
#if defined(WITH_VNNI) || defined(WITH_NEON)
            vu weights = fixed;
#else
            vu weights = sums[i]; /* the compiler would multiply fixed ones only once */
#endif
            sums[i] = quantized ? dot_add(sums[i], weights, seed) : (vu)fused((vf)sums[i], splat(0.5f), (vf)fixed);
            IN_ORDER(sums[i]);
        }
    }
    UNROLLED (int i = 0; i < CHAINS; i++) fixed ^= sums[i];
    for (int i = 0; i < LANES; i++) seed += fixed[i];
    return seed;
}

static void run_peak(const void *context, int begin, int end) {
    const Peak *peak = context;
    for (int item = begin; item < end; item++)
        *peak->checksum += peak->quantized ? run_chains(1, peak->seed + item) : run_chains(0, peak->seed + item);
}
