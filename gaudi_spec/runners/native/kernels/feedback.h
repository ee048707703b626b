/* Rounds weights to int4 one input after another, so that each makes up for the errors of those before it.
   calibration/guide.py works out the order and the shares. */
#pragma once

#include "vector.h"

typedef vf Block[COLUMNS][GROUP]; /* a group of a panel */

typedef struct {
    const int32_t *order; /* the input whose turn it is */
    const float *shares;  /* [turn][earlier turn]: how much of the earlier error is added to the weight */
    int inputs;
} Feedback;

enum { TOGETHER = 8 }; /* turns whose sums share one pass over the earlier errors */

INLINE vf reciprocal(vf x) { return choose(absolute(x) < 1e-30f, splat(0), 1.0f / x); }
INLINE vf int4_level(vf weight, vf inverse_step) { return nearest(clamp(weight * inverse_step, -8, 7)); }

/* Replaces one column of the weights by whole numbers of their steps. */
static void feed_back(Feedback feedback, Block *weights, vf steps[][COLUMNS], int column) {
    int inputs = feedback.inputs;
    vf errors[inputs];
    for (int first = 0; first < inputs; first += TOGETHER) {
        const float *shares = feedback.shares + (size_t)first * inputs;
        vf owed[TOGETHER] = {{0}};
        for (int earlier = 0; earlier < first; earlier++)
            UNROLLED (int t = 0; t < TOGETHER; t++)
                owed[t] = fused(errors[earlier], splat(shares[t * inputs + earlier]), owed[t]);
        UNROLLED (int t = 0; t < TOGETHER; t++) {
            int input = feedback.order[first + t];
            vf *weight = &weights[input / GROUP][column][input % GROUP], step = steps[input / GROUP][column];
            vf rounded = int4_level(*weight + owed[t], reciprocal(step)) * step;
            errors[first + t] = *weight - rounded;
            *weight = rounded;
            UNROLLED (int later = t + 1; later < TOGETHER; later++)
                owed[later] = fused(errors[first + t], splat(shares[later * inputs + first + t]), owed[later]);
        }
    }
}
