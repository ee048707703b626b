/* Activations become int8, with a scale for each token and group.

   Without VNNI, widening every product to 32 bits doubles the multiplications. So a group is summed in two 16-bit
   lanes, one for the first pair of each quad and one for the second, and scales are chosen to make that exact:
   - A lane's 16 weights have a length (L2 norm) of at most 181, and so have its 16 activations. By Cauchy-Schwarz
     their product is at most 32761 in size, so whatever wraps on the way, the final sum is right.
   - A pair of activations sums to at most 128 in size. Times unsigned weights up to 255 that is 32640, so that
     vpmaddubsw never saturates.
   Rounding adds at most 2 to a length and 1 to a pair, hence the limits below. int4 weights need neither rule. */
#pragma once

#include "panel.h"
#include "pool.h"

#define MAX_VALUE 127.0f /* for one value and for a pair */
#define MAX_LENGTH 179.0f

/* Four lanes on every instruction set: a lane is a place in the quad. */
typedef float quad_f __attribute__((vector_size(16)));
typedef int32_t quad_i __attribute__((vector_size(16)));

INLINE float larger(float a, float b) { return a > b ? a : b; }

INLINE quad_f larger_size(quad_f top, quad_f x) {
    quad_f size = (quad_f)((quad_i)x & 0x7fffffff);
    UNROLLED (int i = 0; i < 4; i++) top[i] = larger(size[i], top[i]);
    return top;
}

INLINE void quantize_group(Format format, const float *from, Group *group) {
    quad_f x[GROUP / 4], top = {0}, squares = {0};
    memcpy(x, from, sizeof x);
    UNROLLED (int i = 0; i < GROUP / 4; i++) {
        top = larger_size(top, x[i]);
        if (format == INT8) top = larger_size(top, x[i] + (quad_f){x[i][1], x[i][0], x[i][3], x[i][2]});
        squares += x[i] * x[i];
    }
    float scale = larger(larger(top[0], top[1]), larger(top[2], top[3])) * (1 / MAX_VALUE);
    float even = squares[0] + squares[1], odd = squares[2] + squares[3];
    if (format == INT8) scale = larger(scale, __builtin_sqrtf(larger(even, odd)) * (1 / MAX_LENGTH));
    float inverse = scale > 1e-18f ? 1 / scale : 0; /* below that, the squares have underflowed */

    quad_i rounded[GROUP / 4], sums = {0};
    UNROLLED (int i = 0; i < GROUP / 4; i++) {
        rounded[i] = (((quad_i)(x[i] * inverse + ROUNDER) & 0x1ff) ^ 0x100) - 0x100;
        sums += rounded[i];
    }
    int32_t values[GROUP];
    memcpy(values, rounded, sizeof values);
    for (int i = 0; i < GROUP; i++) group->values[i] = (int8_t)values[i];
    group->scale = scale + (even + odd) * 0; /* a NaN or an infinity stays visible */
    group->offset = dot_offset(sums[0] + sums[1], sums[2] + sums[3], zero_point(format));
}

/* The result is [tiles][groups][tokens of the tile]. An input's buffer is padded with zeros to whole groups. */
static void quantize_groups(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    int groups = divide_up(op->inputs, GROUP);
    for (int first = 0, tile = 1, last; first < call->count; first = last, tile++) {
        last = tile_start(tile, call->count);
        Group *to = call->pass->groups + first * groups + begin * (last - first);
        for (int group = begin; group < end; group++) {
            for (int t = first; t < last; t++, to++) {
                const float *from = op->in + (size_t)t * op->in_stride + group * GROUP;
                op->format == INT8 ? quantize_group(INT8, from, to) : quantize_group(INT4, from, to);
            }
        }
    }
}

static void quantize(const Call *call) {
    share_call(quantize_groups, call, call->pass, divide_up(call->op->inputs, GROUP), 32 * GROUP * call->count);
}
