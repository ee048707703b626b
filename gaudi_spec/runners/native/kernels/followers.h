/* Small operations that are done in the job of the one before them, to save joins. followers.py finds them.

   A thread applies them to the part of the output that it has just finished, which is still in its cache. They do the
   same arithmetic as on their own, so no bit depends on this. */
#pragma once

#include "kv_cache.h"
#include "quantize.h"
#include "tokenwise.h"

/* After NORM or ATTEND, a QUANTIZE gets these channels of one token. */
INLINE void follow_token(const Call *call, int t, int first, int channels) {
    Call next = call_of(call->op + 1, call->pass, call->count);
    quantize_token(&next, t, first / GROUP, divide_up(first + channels, GROUP));
}

static void normalize_and_follow(const void *context, int begin, int end) {
    const Call *call = context;
    for (int t = begin; t < end; t++) {
        normalize_tokens(call, t, t + 1);
        if (call->followers) follow_token(call, t, 0, call->op->inputs);
    }
}

static void normalize_all(const Call *call) {
    int64_t cost = (int64_t)(call->followers ? 48 : 16) * call->op->inputs * call->op->heads;
    share_call(normalize_and_follow, call, call->pass, call->count, cost);
}

/* After a product, followers get a block of its outputs for all tokens: a group for QUANTIZE, and otherwise a head. */
INLINE int block_size(const Call *call) {
    const Op *last = call->op + call->followers;
    return last->kind == QUANTIZE ? GROUP : last->inputs;
}

static void follow_block(const Call *call, int block) {
    float *start = call->op->out + block * block_size(call);
    for (const Op *op = call->op + 1; op <= call->op + call->followers; op++) {
        Call next = call_of(op, call->pass, call->count);
        if (op->kind == QUANTIZE) {
            quantize_groups(&next, block, block + 1);
        } else if (op->kind == STORE) {
            int head = (int)(start - op->other) / op->inputs;
            if (head >= 0 && head < 2 * op->kv_heads) store_heads(&next, head, head + 1);
        } else if (op->kind != MATMUL && start >= op->out && start < op->out + op->heads * op->inputs) {
            Op one = *op;
            one.in = one.out = start, one.heads = 1, next.op = &one;
            (op->kind == NORM ? normalize_tokens : rotate_tokens)(&next, 0, call->count);
        }
    }
}

/* A block may be several threads' work. The one that finishes it goes on to the followers. */
static void finish_panel(const Call *call, int panel) {
    static struct {
        _Alignas(LINE) atomic_int finished; /* panels; 0 between jobs */
    } blocks[MAX_BLOCKS];
    int size = block_size(call), block = panel * PANEL / size;
    if (++blocks[block].finished < divide_up(min(size, call->op->outputs - block * size), PANEL)) return;
    RELEASE(blocks[block].finished, 0);
    follow_block(call, block);
}
