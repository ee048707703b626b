/* Mixtures of experts. ROUTE copies each token to its experts' batches, the usual kernels run on each batch, and
   MERGE sums a token's results. So an expert's matrix is read once in a pass, and only if a token chose it. */
#pragma once

#include "pool.h"
#include "vector.h"

/* The experts with the highest scores, best first. Whatever the scores, even NaN, they are `chosen` different ones. */
static void choose_experts(const Op *op, const float *scores, int *best) {
    for (int expert = 0; expert < op->experts; expert++) {
        int at = min(expert, op->chosen);
        for (; at && scores[expert] > scores[best[at - 1]]; at--)
            if (at < op->chosen) best[at] = best[at - 1];
        if (at < op->chosen) best[at] = expert;
    }
}

/* The softmax's denominator, over the chosen experts or over all. */
static float total_weight(const Op *op, const float *scores, const int *best) {
    float total = 0, top = scores[best[0]];
    if (op->renormalize) {
        for (int rank = 0; rank < op->chosen; rank++) total += exponential(splat(scores[best[rank]] - top))[0];
        return total;
    }
    for (int at = 0; at < op->experts; at += LANES) {
        vf weights = exponential(load_some(scores + at, op->experts - at) - top);
        total += sum_lanes(choose(lane_numbers() < op->experts - at, weights, splat(0)));
    }
    return total;
}

/* Sigmoid scores are the weights themselves. They are ranked with a bias, which is added in place. */
static float weigh_by_score(const Op *op, const float *scores, const int *best, int expert) {
    float total = op->renormalize ? 1e-20f : 1;
    for (int rank = 0; op->renormalize && rank < op->chosen; rank++) total += scores[best[rank]] - op->bias[best[rank]];
    return (scores[expert] - op->bias[expert]) / total * op->scale;
}

/* The other input is the router's scores. The weights, if there are any, are a further factor for each expert. */
static void route(const Call *call) {
    const Op *op = call->op;
    const float *factors = op->weights;
    Routing *routing = call->pass->routing;
    int best[MAX_TOKENS][MAX_CHOSEN], lines[MAX_EXPERTS]; /* first how many each expert has, then its next one */
    memset(lines, 0, op->experts * sizeof(int));
    for (int t = 0; t < call->count; t++) {
        float *scores = (float *)op->other + (size_t)t * op->other_stride;
        for (int expert = 0; op->bias && expert < op->experts; expert++) scores[expert] += op->bias[expert];
        choose_experts(op, scores, best[t]);
        for (int rank = 0; rank < op->chosen; rank++) lines[best[t][rank]]++;
    }
    routing->active = 0;
    for (int expert = 0, first = 0; expert < op->experts; expert++) {
        int count = lines[expert];
        if (count) routing->batches[routing->active++] = (Batch){expert, first, count};
        lines[expert] = first;
        first += count;
    }
    for (int t = 0; t < call->count; t++) {
        const float *scores = op->other + (size_t)t * op->other_stride, *in = op->in + (size_t)t * op->in_stride;
        float total = total_weight(op, scores, best[t]);
        for (int rank = 0; rank < op->chosen; rank++) {
            int expert = best[t][rank], line = lines[expert]++;
            float weight = exponential(splat(scores[expert] - scores[best[t][0]]))[0] / total;
            if (op->bias) weight = weigh_by_score(op, scores, best[t], expert);
            routing->choices[t][rank] = (Choice){line, factors ? weight * factors[expert] : weight};
            memcpy(op->out + (size_t)line * op->out_stride, in, op->inputs * sizeof(float));
        }
    }
}

static void merge_tokens(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (size_t t = begin; t < (size_t)end; t++) {
        const Choice *choices = call->pass->routing->choices[t];
        for (int at = 0; at < op->inputs; at += LANES) {
            int left = op->inputs - at;
            vf sum = {0};
            for (const Choice *choice = choices; choice < choices + op->chosen; choice++) {
                vf result = load_some(op->in + (size_t)choice->line * op->in_stride + at, left);
                sum = fused(result, splat(choice->weight), sum);
            }
            combine_into(op->combine, op->out + t * op->out_stride + at, sum * op->scale, left);
        }
    }
}

typedef struct {
    const Call *call;
    Work *work;
    int items; /* in each batch */
} Batched;

/* Hands the work a call that has only one expert's lines and weights. */
static void work_on_batches(const void *context, int begin, int end) {
    const Batched *batched = context;
    for (int index = begin / batched->items; index * batched->items < end; index++) {
        Op op = *batched->call->op;
        Pass pass = *batched->call->pass;
        Batch batch = pass.routing->batches[index];
        op.in += (size_t)batch.first * op.in_stride;
        pass.groups += (size_t)batch.first * divide_up(op.inputs, GROUP);
        if (op.out) op.out += (size_t)batch.first * op.out_stride;
        if (op.weights) op.weights = (const char *)op.weights + batch.expert * op.expert_bytes;
        if (op.bias) op.bias += (size_t)batch.expert * op.outputs;
        int before = index * batched->items;
        Call own = call_of(&op, &pass, batch.count);
        batched->work(&own, max(begin - before, 0), min(end - before, batched->items));
    }
}

/* Shares a call's items, each of which costs `cost` for each token. Among experts, every batch has those items. */
static void share_batches(Work *work, const Call *call, int items, int64_t cost) {
    if (!call->op->experts) {
        share_call(work, call, call->pass, items, cost * call->count);
        return;
    }
    int active = call->pass->routing->active;
    cost = cost * call->count * call->op->chosen / active;
    share_call(work_on_batches, &(Batched){call, work, items}, call->pass, active * items, cost);
}
