/* Sparse attention's indexer. The past is cut into groups of `span` slots, and a token attends to the `chosen` whole
   groups that score highest, and to the slots after the last whole one.

   The input is a token's query heads. The cache has, at each cell, the key of the group that would end there. A group's
   score is the sum over the heads of their positive products with its key. The output has a float for each of up to
   `outputs` groups: first its score, and then what attention adds to its slots' scores, 0 or minus infinity. */
#pragma once

#include "drafting.h"
#include "pool.h"
#include "vector.h"

enum { SCORED_TOGETHER = 32, HEADS_TOGETHER = 4 };

INLINE int whole_groups(const Op *op, Token token) { return min((token.slot + 1) / op->span, op->outputs); }

INLINE float score_group(const Op *op, const float *queries, const float *key) {
    float score = 0;
    for (int first = 0; first < op->heads; first += HEADS_TOGETHER) {
        vf sums[HEADS_TOGETHER] = {{0}};
        for (int at = 0; at < op->inputs; at += LANES) {
            vf own = load_some(key + at, op->inputs - at);
            UNROLLED (int i = 0; i < HEADS_TOGETHER; i++) {
                const float *query = queries + min(first + i, op->heads - 1) * op->inputs;
                sums[i] = fused(load_some(query + at, op->inputs - at), own, sums[i]);
            }
        }
        for (int i = 0; i < min(HEADS_TOGETHER, op->heads - first); i++) {
            float product = sum_lanes(sums[i]);
            score += product > 0 ? product : 0;
        }
    }
    return score;
}

static void score_groups(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (int first = begin * SCORED_TOGETHER; first < end * SCORED_TOGETHER; first += SCORED_TOGETHER) {
        for (size_t t = 0; t < (size_t)call->count; t++) {
            Token token = call->pass->tokens[t];
            int groups = whole_groups(op, token);
            for (int group = first; groups > op->chosen && group < min(first + SCORED_TOGETHER, groups); group++) {
                const float *key = find_feature(op, token.row, cell_of(token, (group + 1) * op->span - 1));
                op->out[t * op->out_stride + group] = score_group(op, op->in + t * op->in_stride, key);
            }
        }
    }
}

INLINE int count_at_least(const float *scores, int count, float bound) {
    int found = 0;
    for (int i = 0; i < count; i++) found += scores[i] >= bound;
    return found;
}

/* No score is negative, so their bits are in their order, and the lowest that is chosen is found bit by bit. */
static void choose_groups(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        float *scores = op->out + t * op->out_stride;
        int groups = whole_groups(op, call->pass->tokens[t]);
        if (groups <= op->chosen) {
            memset(scores, 0, groups * sizeof(float));
            continue;
        }
        union { uint32_t bits; float value; } lowest = {0}, tried;
        for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
            tried.bits = lowest.bits | bit;
            if (count_at_least(scores, groups, tried.value) >= op->chosen) lowest = tried;
        }
        tried.bits = lowest.bits + 1;
        int ties = op->chosen - count_at_least(scores, groups, tried.value); /* the earliest of them are taken */
        for (int group = 0; group < groups; group++) {
            int taken = scores[group] > lowest.value || (scores[group] == lowest.value && ties-- > 0);
            scores[group] = taken ? 0 : -__builtin_inff();
        }
    }
}

static void select_groups(const Call *call) {
    const Op *op = call->op;
    int most = 0;
    for (int t = 0; t < call->count; t++) most = max(most, whole_groups(op, call->pass->tokens[t]));
    int64_t cost = (int64_t)4 * SCORED_TOGETHER * op->heads * op->inputs * call->count;
    if (most > op->chosen) share_call(score_groups, call, call->pass, divide_up(most, SCORED_TOGETHER), cost);
    share_call(choose_groups, call, call->pass, call->count, (int64_t)32 * (most + 1));
}
