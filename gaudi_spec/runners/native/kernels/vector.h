/* The vector layer: one instruction set's primitives, and the functions built on them.

   A header in isa/ defines LANES and the shape of the inner loops:
     SPAN                         how many panels they multiply at once
     TILE, QUANTIZED_TILE         for how many tokens, so that the sums fit the registers
     HOLDS_GROUP                  whether a group's quantized weights fit there too
   and these functions:
     fused(a, b, c)               a * b + c
     at_least(x, bound), at_most  the bound, if either is a NaN
     load_f16, store_f16, load_bf16, load_i8, store_i8
     look_up(table, codes)        for each byte, from 0 to 15, that byte of the table
     dot_add(sums, weights, quad) adds, in each lane, four unsigned weight bytes times the quad's four signed bytes
     dot_offset(even, odd, zero)  the sums to start from, given the totals of the quads' first and second pairs
     dot_factors(bytes)           LANES int8 factors, in the form that dot_total takes
     dot_total(sums, factors)     the finished sums times the factors, as floats
   With VNNI the sums start from ROUNDER_BITS, so one fused operation both converts and multiplies them.
   Without a four-way dot product, a lane is two wrapping 16-bit sums; quantize.h shows why they are exact. */
#pragma once

#include "layout.h"

#if defined(WITH_AVX512)
#include "isa/avx512.h"
#elif defined(WITH_AVX2)
#include "isa/avx2.h"
#elif defined(WITH_NEON)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

#define F16_MAX 65504.0f

INLINE vf clamp(vf x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }

/* Every quad of lanes gets the sum of all the quads. */
INLINE vf sum_quads(vf x) {
    if (LANES > 8) x += swap_lanes(x, 8 % LANES);
    return LANES > 4 ? x + swap_lanes(x, 4 % LANES) : x;
}

INLINE float sum_lanes(vf x) {
    x = sum_quads(x);
    x += swap_lanes(x, 2);
    return x[0] + x[1];
}

INLINE float max_lanes(vf x) {
    if (LANES > 8) x = at_least(x, swap_lanes(x, 8 % LANES));
    if (LANES > 4) x = at_least(x, swap_lanes(x, 4 % LANES));
    x = at_least(x, swap_lanes(x, 2));
    return at_least(x, swap_lanes(x, 1))[0];
}

INLINE vf load_as(Format format, const void *from) {
    return format == F32 ? load(from) : format == F16 ? load_f16(from) : load_bf16(from);
}

INLINE void combine_into(Combine combine, float *to, vf x, int count) {
    if (combine == ADD) x += load_some(to, count);
    if (combine == MULTIPLY) x *= load_some(to, count);
    store_some(to, x, count);
}

/* e^x for x <= 0, to about a float's last place. Exactly zero far down, which also keeps denormals away. */
INLINE vf exponential(vf x) {
    vf shifted = fused(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
    vf rest = fused(twos, splat(2.12194440e-4f), fused(twos, splat(-0.693359375f), x));
    vf series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED (int i = 0; i < 7; i++) series = fused(series, rest, splat(terms[i]));
    return choose(x < -64.0f, splat(0), series * (vf)(((vu)shifted + 127) << 23));
}

INLINE vf sigmoid(vf x) {
    vf small = exponential(-absolute(x));
    return choose(x < 0.0f, small, splat(1)) / (small + 1.0f);
}

/* The standard normal distribution function (Abramowitz and Stegun, 26.2.17). */
INLINE vf normal_below(vf x) {
    vf t = 1.0f / fused(absolute(x), splat(0.2316419f), splat(1)), series = splat(1.330274429f);
    static const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    UNROLLED (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    vf tail = series * t * 0.39894228f * exponential(x * x * -0.5f);
    return choose(x < 0.0f, tail, 1.0f - tail);
}

/* cap * tanh(x / cap) */
INLINE vf softcap(vf x, float cap) { return (sigmoid(x * (2 / cap)) * 2.0f - 1.0f) * cap; }

INLINE vf activate(Activation activation, vf x, float cap) {
    switch (activation) {
    case RELU: return choose(x < 0.0f, splat(0), x);
    case RELU_SQUARED: return choose(x < 0.0f, splat(0), x * x);
    case SILU: return x * sigmoid(x);
    case GELU: return x * normal_below(x);
    case GELU_TANH: return x * sigmoid(x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case SOFTCAP: return softcap(x, cap);
    case SIGMOID: return sigmoid(x);
    case CLAMPED_SWISH: x = at_most(splat(cap), x); return x * sigmoid(x * 1.702f);
    case CLAMPED_PLUS_ONE: return at_least(splat(-cap), at_most(splat(cap), x)) + 1.0f;
    default: return x;
    }
}
