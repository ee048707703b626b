/* What trained drafters need. Their features are a cache of [rows][ring slots][inputs], as an indexer's keys are. */
#pragma once

#include "pool.h"
#include "vector.h"

INLINE float *find_feature(const Op *op, int row, int cell) {
    return (float *)op->cache + ((size_t)row * op->ring + cell) * op->inputs;
}

/* Stores the input `span` cells after the token's own. */
static void keep_features(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        Token token = call->pass->tokens[t];
        float *feature = find_feature(op, token.row, own_cell(token) + op->span);
        memcpy(feature, op->in + t * op->in_stride, op->inputs * sizeof(float));
    }
}

/* A drafter's token has the feature that its parent left, one cell after its own. */
static void recall_features(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        Token token = call->pass->tokens[t];
        const float *feature = find_feature(op, token.row, cell_of(token, token.slot - 1) + 1);
        memcpy(op->out + t * op->out_stride, feature, op->inputs * sizeof(float));
    }
}

static void move_feature(const Op *op, int row, int from, int to) {
    memcpy(find_feature(op, row, to), find_feature(op, row, from), op->inputs * sizeof(float));
}

/* A causal convolution within a block, whose tokens follow each other in the pass. The weights are [window][channels],
   the latest tap first. The other input, [window][channels / span], adds a number to each `span` of them. */
static void convolve_in_blocks(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    const float *weights = op->weights;
    int groups = op->inputs / op->span;
    for (size_t t = begin; t < (size_t)end; t++) {
        int taps = min(op->window, call->pass->tokens[t].slot - call->pass->tokens[t].kept + 1);
        for (int group = 0; group < groups; group++) {
            for (int at = group * op->span, left = op->span; left > 0; at += LANES, left -= LANES) {
                vf sum = {0};
                for (int tap = 0; tap < taps; tap++) {
                    float shift = op->other[t * op->other_stride + tap * groups + group];
                    vf x = load_some(op->in + (t - tap) * op->in_stride + at, left);
                    sum = fused(load_some(weights + tap * op->inputs + at, left) + shift, x, sum);
                }
                combine_into(op->combine, op->out + t * op->out_stride + at, sum, left);
            }
        }
    }
}
