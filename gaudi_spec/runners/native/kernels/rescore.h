/* An assistant's output layer: all of it at four bits, and then each token's best panels again at eight.

   The weights are the int8 matrix. It has no bias, so `bias` holds the int4 copy. */
#pragma once

#include "matmul.h"
#include "quantize.h"

enum { RESCORED = 8 }; /* panels; they hold the best token 999 times in 1,000 */

/* The panels with the highest scores, of which the earlier wins a tie. Returns how many; NaNs give none. */
static int best_panels(const float *scores, int outputs, int32_t *panels) {
    float tops[RESCORED], least = -__builtin_inff();
    int count = 0;
    for (int at = 0; at < outputs; at += PANEL) {
        vf most = splat(least);
        for (int from = at, left = outputs - at; from < at + PANEL && left > 0; from += LANES, left -= LANES)
            most = at_least(choose(lane_numbers() < left, load_some(scores + from, left), most), most);
        float top = max_lanes(most);
        if (top <= least) continue;
        count = min(count + 1, RESCORED);
        int place = count - 1;
        for (; place && tops[place - 1] < top; place--) {
            tops[place] = tops[place - 1];
            panels[place] = panels[place - 1];
        }
        tops[place] = top;
        panels[place] = at / PANEL;
        if (count == RESCORED) least = tops[RESCORED - 1];
    }
    return count;
}

/* Tokens are rescored one by one, so that none's logits depend on the others. */
static void rescore_tokens(const void *context, int begin, int end) {
    const Call *call = context;
    for (size_t t = begin; t < (size_t)end; t++) {
        int32_t panels[RESCORED];
        Op exact = *call->op;
        Pass pass = *call->pass;
        exact.in += t * exact.in_stride, exact.out += t * exact.out_stride, exact.bias = NULL;
        pass.groups += t * divide_up(exact.inputs, GROUP), pass.threads = 1;
        pass.panels = panels, pass.listed = best_panels(exact.out, exact.outputs, panels);
        Call one = call_of(&exact, &pass, 1);
        quantize(&one);
        matmul(&one);
    }
}

static void score_twice(const Call *call) {
    Op rough = *call->op;
    rough.weights = rough.bias, rough.bias = NULL, rough.format = INT4;
    Call all = call_of(&rough, call->pass, call->count);
    quantize(&all);
    matmul(&all);
    share_call(rescore_tokens, call, call->pass, call->count, 8 * rough.outputs + RESCORED * PANEL * rough.inputs);
}
