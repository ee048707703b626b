/* Activations become int8, with a scale for each token and group.

   Without VNNI, widening every product to 32 bits doubles the multiplications. So a group is summed in two 16-bit
   lanes, one for the first pair of each quad and one for the second, and scales are chosen to make that exact:
   - A lane's 16 weights have a length (L2 norm) of at most 181, and so have its 16 activations. By Cauchy-Schwarz
     their product is at most 32761 in size, so whatever wraps on the way, the final sum is right.
   - A pair of activations sums to at most 128 in size. Times unsigned weights up to 255 that is 32640, so that
     vpmaddubsw never saturates.
   Rounding adds at most 2 to a length and 1 to a pair, hence the limits below. Levels of 4 bits need neither rule. */
#pragma once

#include "experts.h"
#include "panel.h"
#include "pool.h"

#define MAX_VALUE 127.0f /* for one value and for a pair */
#define MAX_LENGTH 179.0f

INLINE float larger(float a, float b) { return a > b ? a : b; }

/* Lanes 0 and 2 get the sums over the quads' first and second pairs. */
INLINE vf sum_pairs(vf x) { return sum_quads(x + swap_lanes(x, 1)); }

INLINE void quantize_group(Format format, const float *from, Group *group) {
    vf top = {0}, squares = {0}, sums = {0};
    UNROLLED (int at = 0; at < GROUP; at += LANES) {
        vf x = load(from + at), size = absolute(x);
        top = at_least(format == INT8 ? at_least(absolute(x + swap_lanes(x, 1)), size) : size, top);
        squares = fused(x, x, squares);
    }
    squares = sum_pairs(squares);
    float scale = max_lanes(top) * (1 / MAX_VALUE);
    if (format == INT8) scale = larger(scale, __builtin_sqrtf(larger(squares[0], squares[2])) * (1 / MAX_LENGTH));
    float inverse = scale > 1e-18f ? 1 / scale : 0; /* below that, the squares have underflowed */
    UNROLLED (int at = 0; at < GROUP; at += LANES) {
        vf levels = nearest(clamp(load(from + at) * inverse, -MAX_VALUE, MAX_VALUE));
        store_i8(group->values + at, __builtin_convertvector(levels, vi));
        sums += levels;
    }
    sums = sum_pairs(sums);
    group->scale = scale + (squares[0] + squares[2]) * 0; /* a NaN or an infinity stays visible */
    group->total = scale * (sums[0] + sums[2]) * SHIFT_UNIT;
    group->offset = dot_offset((int)sums[0], (int)sums[2], zero_point(format));
}

/* Groups `begin` to `end` of one token. The result is [groups][tokens]. Buffers are padded with zeros to groups. */
static void quantize_token(const Call *call, int t, int begin, int end) {
    size_t count = call->count;
    Format format = call->op->format;
    const float *from = call->op->in + (size_t)t * call->op->in_stride;
    Group *to = groups_of(call) + t;
    for (int group = begin; group < end; group++) {
        if (has_byte_levels(format)) quantize_group(INT8, from + group * GROUP, to + group * count);
        else quantize_group(INT4, from + group * GROUP, to + group * count);
    }
}

static void quantize_groups(const void *context, int begin, int end) {
    const Call *call = context;
    for (int t = 0; t < call->count; t++) quantize_token(call, t, begin, end);
}

static void quantize(const Call *call) {
    share_batches(quantize_groups, call, divide_up(call->op->inputs, GROUP), 32 * GROUP);
}
