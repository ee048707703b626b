/* Vector types of LANES lanes, and the operations that the compiler can derive for any instruction set. */
#pragma once

#include <string.h>

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));

enum { COLUMNS = PANEL / LANES }; /* vectors across a panel */

/* Left alone, gcc regroups a tile's operations until its sums no longer fit the registers. */
#ifdef __AVX2__
#define IN_ORDER(sums) __asm__("" : "+v"(sums))
#else
#define IN_ORDER(sums)
#endif

/* Hides a pointer's value. The compiler would otherwise hold on to what it points to, and run out of registers. */
#define FORGET(pointer) __asm__("" : "+r"(pointer))

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vu splat_bits(uint32_t x) { return x + (vu){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf absolute(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE int32_t join_halves(int low, int high) { return (int32_t)((uint16_t)low | (uint32_t)high << 16); }

/* Adding this leaves the nearest integer in a float's low bits. */
#define ROUNDER 0x1.8p23f
enum { ROUNDER_BITS = 0x4b400000 }; /* and a small integer added to these bits makes the float of their sum */
INLINE vf nearest(vf x) { return x + ROUNDER - ROUNDER; }

INLINE vf load(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, vf x) { memcpy(to, &x, sizeof x); }

/* The next two touch only the first `count` floats, when that is less than a vector. */
INLINE vf load_some(const float *from, int count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

INLINE void store_some(float *to, vf x, int count) {
    if (count >= LANES) {
        store(to, x);
    } else {
        float lanes[LANES];
        store(lanes, x);
        memcpy(to, lanes, count * sizeof(float));
    }
}

INLINE vi lane_numbers(void) {
    vi numbers = {0};
    UNROLLED (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

/* Lane i takes the value of lane i ^ distance. */
INLINE vf swap_lanes(vf x, int distance) {
#ifdef __clang__
    vf swapped = x;
    UNROLLED (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
#else
    return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}
