/* Hyper-connections: the residual is `heads` streams of `inputs` channels, side by side. */
#pragma once

#include "pool.h"
#include "vector.h"

/* The sum of the streams, each channel weighted by its place in the other input. */
static void gather_streams(const void *context, int begin, int end) {
    const Op *op = ((const Call *)context)->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        const float *in = op->in + t * op->in_stride, *weights = op->other + t * op->other_stride;
        for (int at = 0; at < op->inputs; at += LANES) {
            int left = op->inputs - at;
            vf sum = {0};
            for (int from = at; from < op->heads * op->inputs; from += op->inputs)
                sum = fused(load_some(in + from, left), load_some(weights + from, left), sum);
            store_some(op->out + t * op->out_stride + at, sum, left);
        }
    }
}

/* The input goes into every stream, times that stream's number in the other input if there is one. */
static void scatter_streams(const void *context, int begin, int end) {
    const Op *op = ((const Call *)context)->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        for (int stream = 0; stream < op->heads; stream++) {
            const float *in = op->in + t * op->in_stride;
            float *out = op->out + t * op->out_stride + stream * op->inputs;
            float factor = op->other ? op->other[t * op->other_stride + stream] : 1;
            for (int at = 0; at < op->inputs; at += LANES)
                combine_into(op->combine, out + at, load_some(in + at, op->inputs - at) * factor, op->inputs - at);
        }
    }
}

/* A gate for each stream: the sigmoid of the signed square root of its channels' scaled sum. */
static void gate_streams(const void *context, int begin, int end) {
    const Op *op = ((const Call *)context)->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        for (int stream = 0; stream < op->heads; stream++) {
            const float *in = op->in + t * op->in_stride + stream * op->inputs;
            vf sums = {0};
            for (int at = 0; at < op->inputs; at += LANES) sums += load_some(in + at, op->inputs - at);
            float sum = sum_lanes(sums) * op->scale, size = __builtin_fabsf(sum);
            float root = __builtin_sqrtf(size < 1e-6f ? 1e-6f : size) * ((sum > 0) - (sum < 0));
            store_some(op->out + t * op->out_stride + stream, activate(SIGMOID, splat(root), 0), 1);
        }
    }
}
