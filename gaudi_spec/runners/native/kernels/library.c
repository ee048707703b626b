/* The native runner's kernels, as one translation unit. Python records a plan; this replays it, knowing no model. */
#include "attention.h"
#include "convolution.h"
#include "delta.h"
#include "drafting.h"
#include "experts.h"
#include "guard.h"
#include "matmul.h"
#include "pack.h"
#include "peak.h"
#include "placement.h"
#include "quantize.h"
#include "rescore.h"
#include "scan.h"
#include "select.h"
#include "streams.h"
#include "tokenwise.h"

/* In the cache that the operation writes, if any, brings a branch from its cells to its slots. */
static void keep_branch(const Op *op, Token token) {
    for (int slot = token.kept; slot <= token.slot; slot++) {
        int cell = cell_of(token, slot);
        if (cell == slot) continue;
        if (op->kind == STORE) move_keys_and_values(op, token.row, cell, slot);
        if (op->kind == CONVOLVE) move_convolution_input(op, token.row, cell, slot);
        if (op->kind == DELTA || op->kind == MAMBA) move_record(op, token.row, cell, slot);
        if (op->kind == KEEP) move_feature(op, token.row, cell, slot);
    }
}

/* Runs ops[next:count] for about `budget` seconds at most, so that Python can see to signals. Returns the next op. */
EXPORT int replay(const Op *ops, int next, int count, const Pass *pass, double budget) {
    double deadline = seconds() + budget;
    make_way();
    while (next < count) {
        const Op *op = &ops[next++];
        if (pass->keeping) {
            for (int t = 0; op->cache && t < pass->count; t++) keep_branch(op, pass->tokens[t]);
            continue;
        }
        Call call = {op, pass, op->wanted_only ? pass->wanted : pass->count, 0};
        if (op->followers <= count - next) next += call.followers = op->followers;
        if (!call.count) continue;
        switch ((Kind)op->kind) {
        case EMBED:
        case POSITION: each_token(embed_tokens, &call); break;
        case NORM: normalize_all(&call); break;
        case ROPE: each_token(rotate_tokens, &call); break;
        case QUANTIZE: quantize(&call); break;
        case MATMUL: matmul(&call); break;
        case STORE: store_in_cache(&call); break;
        case ATTEND: attend(&call); break;
        case SCALE: each_token(scale_tokens, &call); break;
        case CONVOLVE: convolve(&call); break;
        case MAMBA:
        case DELTA: apply_delta_rule(&call); break;
        case ROUTE: route(&call); break;
        case MERGE: each_token(merge_tokens, &call); break;
        case KEEP: each_token(keep_features, &call); break;
        case RECALL: each_token(recall_features, &call); break;
        case CONVOLVE_BLOCK: each_token(convolve_in_blocks, &call); break;
        case SELECT: select_groups(&call); break;
        case GATHER: each_token(gather_streams, &call); break;
        case SCATTER: each_token(scatter_streams, &call); break;
        case AGREE: each_token(gate_streams, &call); break;
        case SCORE_TWICE: score_twice(&call); break;
        }
        if (op->kind == MATMUL && seconds() > deadline) break;
    }
    return next;
}

EXPORT void set_prefetch(int weights, int past) {
    ahead.weights = weights;
    ahead.past = past;
}

EXPORT void pack(const Packing *job, int threads) {
    share(pack_panels, job, job->last - job->first, divide_up(4096, job->inputs), threads);
}

EXPORT void pack_codes(const Coding *job, int threads) {
    share(pack_coded_panels, job, job->outputs / PANEL, divide_up(1 << 14, job->inputs), threads);
}

/* Returns how many multiplications that was. */
EXPORT double peak(int quantized, int items, int threads) {
    _Atomic uint32_t checksum = 0;
    share(run_peak, &(Peak){quantized, ROUNDER_BITS, &checksum}, items, 1, threads);
    return (double)items * TURNS * CHAINS * LANES * (quantized ? 4 : 1);
}

/* The checksum of `blocks` times SCAN_BLOCK bytes, read as 1, 2 or 4 streams with a prefetch `ahead` in each. */
EXPORT uint64_t scan(const char *data, int blocks, int streams, int ahead, int threads) {
    _Atomic uint64_t checksum = 0;
    share(scan_blocks, &(Scan){data, blocks, streams, ahead, &checksum}, blocks, 4, threads);
    return checksum;
}
