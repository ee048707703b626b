/* A pass's tokens in the order that a recurrence needs: row by row, and cell by cell. */
#pragma once

#include "plan.h"

typedef struct {
    Call call;
    int order[MAX_TOKENS];      /* indices into the pass's tokens */
    int starts[MAX_TOKENS + 1]; /* of each row in that order */
    int rows;
} Sequence;

INLINE int precedes(const Token *a, const Token *b) {
    return a->row != b->row ? a->row < b->row : own_cell(*a) < own_cell(*b);
}

static Sequence in_sequence(const Call *call) {
    const Token *tokens = call->pass->tokens;
    Sequence sequence = {.call = *call};
    int *order = sequence.order;
    for (int t = 0; t < call->count; t++) {
        int at = t;
        for (; at && precedes(&tokens[t], &tokens[order[at - 1]]); at--) order[at] = order[at - 1];
        order[at] = t;
    }
    for (int i = 0; i < call->count; i++)
        if (!i || tokens[order[i]].row != tokens[order[i - 1]].row) sequence.starts[sequence.rows++] = i;
    sequence.starts[sequence.rows] = call->count;
    return sequence;
}
