/* A causal convolution of each channel by itself. The weights are [window][channels], the oldest tap first.
   With no weights, each is `scale`. The taps are `span` slots apart, or next to each other.

   The cache is [rows][ring][channels]: the inputs by cell, so that a rejected draft's is simply overwritten. */
#pragma once

#include "pool.h"
#include "sequence.h"
#include "vector.h"

enum { CHANNEL_BLOCK = 512 };

static void convolve_blocks(const void *context, int begin, int end) {
    const Sequence *sequence = context;
    const Op *op = sequence->call.op;
    size_t channels = op->inputs;
    int taps = op->window, apart = max(op->span, 1), last = min(end * CHANNEL_BLOCK, op->inputs);
    for (int i = 0; i < sequence->call.count; i++) {
        size_t t = sequence->order[i];
        Token token = sequence->call.pass->tokens[t];
        float *ring = (float *)op->cache + (size_t)token.row * op->ring * channels;
        float *own = ring + own_cell(token) % op->ring * channels, *out = op->out + t * op->out_stride;
        const float *inputs[MAX_TAPS], *in = op->in + t * op->in_stride, *weights = op->weights;
        int oldest = max(taps - 1 - token.slot / apart, 0); /* the taps before it fall before the text */
        for (int tap = oldest; tap < taps - 1; tap++)
            inputs[tap] = ring + cell_of(token, token.slot - (taps - 1 - tap) * apart) % op->ring * channels;
        inputs[taps - 1] = in;
        for (int at = begin * CHANNEL_BLOCK; at < last; at += LANES) {
            int left = last - at;
            vf sum = op->bias ? load_some(op->bias + at, left) : splat(0);
            for (int tap = oldest; tap < taps; tap++) {
                vf weight = weights ? load_some(weights + tap * channels + at, left) : splat(op->scale);
                sum = fused(weight, load_some(inputs[tap] + at, left), sum);
            }
            store_some(own + at, load_some(in + at, left), left);
            store_some(out + at, activate(op->activation, sum, op->cap), left);
        }
    }
}

static void move_convolution_input(const Op *op, int row, int from, int to) {
    size_t channels = op->inputs;
    float *ring = (float *)op->cache + (size_t)row * op->ring * channels;
    memcpy(ring + to % op->ring * channels, ring + from % op->ring * channels, channels * sizeof(float));
}

static void convolve(const Call *call) {
    Sequence sequence = in_sequence(call);
    int64_t cost = (int64_t)16 * CHANNEL_BLOCK * call->op->window * call->count;
    share_call(convolve_blocks, &sequence, call->pass, divide_up(call->op->inputs, CHANNEL_BLOCK), cost);
}
