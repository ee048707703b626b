/* Attention over the KV cache. The input is a token's query heads; the other input is its key heads, then its value
   heads. A bias is a sink for each head: a score that takes its share of the softmax, and has no value.

   A layer's cache is [rows][kv_heads][pages]. A page holds keys as panels of slots, [PAGE / PANEL][channels][PANEL],
   then values as panels of channels, [channels / PANEL][PAGE][PANEL]. So both products are the matrix kernel's, and
   a head's past is one stream. Softmax is updated page by page, and a slot that a query cannot see adds an exact
   zero: the result does not depend on which queries share a tile. So a sliding layer's pages can be a ring. */
#pragma once

#include <float.h>

#include "panel.h"
#include "pool.h"

INLINE size_t panel_bytes(Format format, int inputs) { return inputs * PANEL * float_bytes(format); }
INLINE int padded_head(const Op *op) { return round_up(op->inputs, PANEL); }
INLINE size_t key_bytes(const Op *op) { return PAGE * padded_head(op) * float_bytes(op->format); }

INLINE char *find_page(const Call *call, int row, int kv_head, int slot) {
    size_t head = (size_t)row * call->op->kv_heads + kv_head;
    return (char *)call->op->cache + (head * call->op->ring + slot / PAGE % call->op->ring) * 2 * key_bytes(call->op);
}

/* The cache holds only finite numbers, so that a zero weight always cancels one. */
INLINE void store_finite(Format format, void *to, vf x) {
    format == F32 ? store(to, clamp(x, -FLT_MAX, FLT_MAX)) : store_f16(to, clamp(x, -F16_MAX, F16_MAX));
}

INLINE void store_head_as(Format format, const Call *call, int t, int head, char *page) {
    const Op *op = call->op;
    size_t size = float_bytes(format), slot = call->pass->tokens[t].slot % PAGE;
    const float *key = op->other + (size_t)t * op->other_stride + head * op->inputs;
    const float *value = key + op->kv_heads * op->inputs;
    char *values = page + key_bytes(op);
    char *keys = page + slot / PANEL * panel_bytes(format, padded_head(op)) + slot % PANEL * size;
    for (int at = 0; at < op->inputs; at += LANES) {
        char lanes[sizeof(vf)];
        int left = op->inputs - at;
        store_finite(format, lanes, load_some(key + at, left));
        for (int i = 0; i < min(LANES, left); i++) memcpy(keys + (at + i) * PANEL * size, lanes + i * size, size);
        char *to = values + ((at / PANEL * PAGE + slot) * PANEL + at % PANEL) * size;
        store_finite(format, to, load_some(value + at, left));
    }
}

static void store_head(const Call *call, int t, int head, char *page) {
    call->op->format == F32 ? store_head_as(F32, call, t, head, page) : store_head_as(F16, call, t, head, page);
}

static void store_heads(const void *context, int begin, int end) {
    const Call *call = context;
    const Token *tokens = call->pass->tokens;
    for (int head = begin; head < end; head++)
        for (int t = 0; t < call->count; t++)
            if (!tokens[t].aside) store_head(call, t, head, find_page(call, tokens[t].row, head, tokens[t].slot));
}

static void store_in_cache(const Call *call) {
    share_call(store_heads, call, call->pass, call->op->kv_heads, (int64_t)256 * call->op->inputs * call->count);
}

/* A tile of queries is some consecutive tokens of a row, times some of the heads that share a key head. */
typedef struct {
    Call call;
    int starts[MAX_TOKENS + 1]; /* of the runs of tokens */
    int runs, head_tiles;
} Tiling;

typedef struct {
    int first, last;  /* the slots that it sees */
    float top, total; /* its highest score so far, and the sum of the weights relative to that */
    float *out;
} Query;

INLINE int first_visible(const Op *op, Token token) {
    return op->window ? max((op->anchored ? token.kept : token.slot) - op->window + 1, 0) : 0;
}

INLINE int last_visible(const Call *call, Token token) {
    return call->op->both_ways ? token.kept + call->pass->block - 1 : token.slot;
}

/* Turns a page's scores into weights, and returns the factor by which the earlier pages' weights shrink. */
INLINE float weigh(Query *query, float cap, float *scores, int start, int begin, int end) {
    vf tops = splat(query->top), totals = {0};
    int sees_all = query->first <= start && start + PAGE - 1 <= query->last;
    for (int at = begin; at < end; at += LANES) {
        vi slots = lane_numbers() + (start + at);
        vf x = cap ? softcap(load(scores + at), cap) : load(scores + at);
        if (!sees_all) x = choose((slots >= query->first) & (slots <= query->last), x, splat(-__builtin_inff()));
        store(scores + at, x);
        tops = at_least(x, tops);
    }
    float top = max_lanes(tops), shrink = top == query->top ? 1 : exponential(splat(query->top - top))[0];
    for (int at = begin; at < end; at += LANES) {
        vf weights = exponential(load(scores + at) - top);
        store(scores + at, weights);
        totals += weights;
    }
    query->top = top;
    query->total = query->total * shrink + sum_lanes(totals);
    return shrink;
}

/* Up to SPAN of a page's `panels` that lie `apart`. A missing one is made up by a copy of the last. */
INLINE void multiply_cached(const Op *op, int count, const char *data, int panels, size_t apart, Product *product) {
    for (int p = 0; p < SPAN; p++) product->panels[p] = plain_panel(data + min(p, panels - 1) * apart, op->format);
    multiply_tile(op->format, count, product);
}

/* `last_page`, if given, is read in place of the page that holds the last slot. */
static void attend_tile(const Call *call, int row, int kv_head, Query *queries, int count, const float *x,
                        const char *last_page) {
    enum { STEP = SPAN * PANEL };
    const Op *op = call->op;
    int first = queries[0].first, last = queries[count - 1].last, size = padded_head(op), width = round_up(size, STEP);
    size_t key_panel = panel_bytes(op->format, size), value_panel = panel_bytes(op->format, PAGE);
    _Alignas(LINE) float mixed[TILE * MAX_HEAD], scores[TILE][PAGE];
    Product by_keys = {.inputs = size, .x = x, .stride = size, .sums_stride = PAGE, .ahead = ahead.past};
    Product by_values = {.stride = PAGE, .sums_stride = width, .ahead = ahead.past};
    memset(mixed, 0, count * width * sizeof(float));

    for (int start = first / PAGE * PAGE; start <= last; start += PAGE) {
        const char *page = last_page && last < start + PAGE ? last_page : find_page(call, row, kv_head, start);
        int begin = max(first - start, 0) / STEP * STEP, end = min(round_up(last - start + 1, SLICE), PAGE);
        memset(scores, 0, count * sizeof *scores);
        for (int at = begin; at < end; at += STEP) {
            by_keys.sums = scores[0] + at;
            multiply_cached(op, count, page + at / PANEL * key_panel, SPAN, key_panel, &by_keys);
        }
        for (int q = 0; q < count; q++) {
            float shrink = weigh(&queries[q], op->cap, scores[q], start, begin, end), *sums = mixed + q * width;
            for (int at = 0; shrink != 1 && at < size; at += LANES) store(sums + at, load(sums + at) * shrink);
        }
        by_values.inputs = end - begin, by_values.x = scores[0] + begin;
        for (int at = 0; at < size; at += STEP) {
            const char *values = page + key_bytes(op) + at / PANEL * value_panel + panel_bytes(op->format, begin);
            by_values.sums = mixed + at;
            multiply_cached(op, count, values, (size - at) / PANEL, value_panel, &by_values);
        }
    }
    for (int q = 0; q < count; q++) {
        float share = 1 / queries[q].total;
        for (int at = 0; at < op->inputs; at += LANES)
            store_some(queries[q].out + at, load(mixed + q * width + at) * share, op->inputs - at);
    }
}

/* A token aside is stored in a copy of its page, so that its sums are those of a token in the cache, bit for bit. */
__attribute__((noinline)) static void attend_aside(const Call *call, int t, int kv_head, Query *queries, int count,
                                                   const float *x) {
    Token token = call->pass->tokens[t];
    _Alignas(LINE) char page[2 * key_bytes(call->op)];
    memcpy(page, find_page(call, token.row, kv_head, token.slot), sizeof page);
    store_head(call, t, kv_head, page);
    attend_tile(call, token.row, kv_head, queries, count, x, page);
}

static void attend_tiles(const void *context, int begin, int end) {
    const Tiling *tiling = context;
    const Op *op = tiling->call.op;
    const Token *tokens = tiling->call.pass->tokens;
    int sharing = op->heads / op->kv_heads, size = padded_head(op);
    for (int item = begin; item < end; item++) {
        int tile = item % tiling->head_tiles, run = item / tiling->head_tiles % tiling->runs;
        int kv_head = item / tiling->head_tiles / tiling->runs, count = 0;
        Query queries[TILE];
        float x[TILE * MAX_HEAD];
        for (int t = tiling->starts[run]; t < tiling->starts[run + 1]; t++) {
            for (int head = tile_start(tile, sharing); head < tile_start(tile + 1, sharing); head++, count++) {
                int offset = (kv_head * sharing + head) * op->inputs, last = last_visible(&tiling->call, tokens[t]);
                const float *in = op->in + (size_t)t * op->in_stride + offset;
                for (int at = 0; at < size; at += LANES)
                    store(x + count * size + at, load_some(in + at, max(op->inputs - at, 0)) * op->scale);
                float *out = op->out + (size_t)t * op->out_stride + offset;
                float sink = op->bias ? op->bias[kv_head * sharing + head] : -FLT_MAX;
                queries[count] = (Query){first_visible(op, tokens[t]), last, sink, op->bias != NULL, out};
            }
        }
        int first = tiling->starts[run];
        if (tokens[first].aside) attend_aside(&tiling->call, first, kv_head, queries, count, x);
        else attend_tile(&tiling->call, tokens[first].row, kv_head, queries, count, x, NULL);
    }
}

static void attend(const Call *call) {
    const Op *op = call->op;
    const Token *tokens = call->pass->tokens;
    int sharing = op->heads / op->kv_heads, longest = max(TILE / sharing, 1);
    Tiling tiling = {.call = *call, .head_tiles = divide_up(sharing, TILE)};
    int64_t cost = 0;
    for (int t = 0; t < call->count; t++) {
        int follows = t && tokens[t].row == tokens[t - 1].row && tokens[t].slot == tokens[t - 1].slot + 1;
        follows = follows && !tokens[t].aside && !tokens[t - 1].aside;
        if (!follows || t - tiling.starts[tiling.runs - 1] == longest) tiling.starts[tiling.runs++] = t;
        cost += (int64_t)8 * op->heads * op->inputs * (tokens[t].slot - first_visible(op, tokens[t]) + PANEL);
    }
    tiling.starts[tiling.runs] = call->count;
    int items = op->kv_heads * tiling.runs * tiling.head_tiles;
    share_call(attend_tiles, &tiling, call->pass, items, cost / items);
}
