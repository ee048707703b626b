/* Attention over the KV cache. The input is a token's query heads. What is stored is the other input: its key heads,
   then its value heads. A bias is a sink for each head: a score that takes its share of the softmax, and has no value.

   With a `span`, the other input of ATTEND says which groups of so many slots a token sees (select.h).

   A layer's cache is [rows][kv_heads][pages]. A page holds keys as panels of slots, [PAGE / PANEL][channels][PANEL],
   then values as panels of channels, [channels / PANEL][PAGE][PANEL]. So both products are the matrix kernel's, and
   a head's past is one stream. Softmax is updated page by page, and a slot that a query cannot see adds an exact
   zero: the result does not depend on which queries share a tile. So a sliding layer's pages can be a ring.

   A tree's drafts share tiles too. A query's scores are brought from its ancestors' cells to their slots for the
   softmax, and the weights go back to the cells. Those are in the slots' order, so every sum is that of a chain. */
#pragma once

#include <float.h>

#include "panel.h"
#include "pool.h"

INLINE size_t panel_bytes(Format format, int inputs) { return inputs * PANEL * float_bytes(format); }
INLINE int padded_head(const Op *op) { return round_up(op->inputs, PANEL); }
INLINE size_t key_bytes(const Op *op) { return PAGE * padded_head(op) * float_bytes(op->format); }

INLINE char *find_page(const Op *op, int row, int kv_head, int cell) {
    size_t head = (size_t)row * op->kv_heads + kv_head;
    return (char *)op->cache + (head * op->ring + cell / PAGE % op->ring) * 2 * key_bytes(op);
}

/* Where in its page a cell has this channel. */
INLINE size_t key_offset(const Op *op, Format format, int cell, int channel) {
    return ((cell % PAGE / PANEL * padded_head(op) + channel) * PANEL + cell % PANEL) * float_bytes(format);
}

INLINE size_t value_offset(const Op *op, Format format, int cell, int channel) {
    return key_bytes(op) + ((channel / PANEL * PAGE + cell % PAGE) * PANEL + channel % PANEL) * float_bytes(format);
}

/* The cache holds only finite numbers, so that a zero weight always cancels one. */
INLINE void store_finite(Format format, void *to, vf x) {
    format == F32 ? store(to, clamp(x, -FLT_MAX, FLT_MAX)) : store_f16(to, clamp(x, -F16_MAX, F16_MAX));
}

INLINE void store_head(Format format, const Call *call, int t, int head) {
    const Op *op = call->op;
    Token token = call->pass->tokens[t];
    int cell = own_cell(token);
    size_t size = float_bytes(format);
    const float *key = op->other + (size_t)t * op->other_stride + head * op->inputs;
    const float *value = key + op->kv_heads * op->inputs;
    char *page = find_page(op, token.row, head, cell), *keys = page + key_offset(op, format, cell, 0);
    for (int at = 0; at < op->inputs; at += LANES) {
        char lanes[sizeof(vf)];
        int left = op->inputs - at;
        store_finite(format, lanes, load_some(key + at, left));
        for (int i = 0; i < min(LANES, left); i++) memcpy(keys + (at + i) * PANEL * size, lanes + i * size, size);
        store_finite(format, page + value_offset(op, format, cell, at), load_some(value + at, left));
    }
}

static void store_heads(const void *context, int begin, int end) {
    const Call *call = context;
    for (int head = begin; head < end; head++)
        for (int t = 0; t < call->count; t++)
            call->op->format == F32 ? store_head(F32, call, t, head) : store_head(F16, call, t, head);
}

INLINE void move_heads(Format format, const Op *op, int row, int from, int to) {
    size_t size = float_bytes(format);
    for (int head = 0; head < op->kv_heads; head++) {
        const char *source = find_page(op, row, head, from), *key = source + key_offset(op, format, from, 0);
        char *page = find_page(op, row, head, to), *place = page + key_offset(op, format, to, 0);
        for (int at = 0; at < op->inputs; at++) memcpy(place + at * PANEL * size, key + at * PANEL * size, size);
        for (int at = 0; at < op->inputs; at += PANEL)
            memcpy(page + value_offset(op, format, to, at), source + value_offset(op, format, from, at), PANEL * size);
    }
}

static void move_keys_and_values(const Op *op, int row, int from, int to) {
    op->format == F32 ? move_heads(F32, op, row, from, to) : move_heads(F16, op, row, from, to);
}

static void store_in_cache(const Call *call) {
    share_call(store_heads, call, call->pass, call->op->kv_heads, (int64_t)256 * call->op->inputs * call->count);
}

/* A tile of queries is some tokens of a row with consecutive cells, times some of the heads that share a key head. */
typedef struct {
    Call call;
    int starts[MAX_TOKENS + 1]; /* of the runs of tokens */
    int runs, head_tiles;
} Tiling;

typedef struct {
    int first, last;  /* the slots that it sees */
    float top, total; /* its highest score so far, and the sum of the weights relative to that */
    float *out;
    Token token;
    const float *selection; /* or NULL */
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

/* Of the page from `start`, the slots of the query's branch that it sees, and their cells: both from that start. */
INLINE int list_branch(const Query *query, int start, int *slots, int *cells) {
    int count = 0, slot = query->token.kept, last = min(query->last, start + PAGE - 1);
    for (uint32_t bits = query->token.branch; bits && slot <= last; bits &= bits - 1, slot++) {
        if (slot < max(query->first, start)) continue;
        slots[count] = slot - start;
        cells[count++] = query->token.kept + __builtin_ctz(bits) - start;
    }
    return count;
}

INLINE void hide_unselected(const Op *op, const Query *query, float *scores, int start, int begin, int end) {
    int stop = min(start + end, min((query->token.slot + 1) / op->span, op->outputs) * op->span);
    for (int slot = start + begin, group = slot / op->span; slot < stop; group++)
        for (; slot < min((group + 1) * op->span, stop); slot++) scores[slot - start] += query->selection[group];
}

static void attend_tile(const Op *op, int row, int kv_head, Query *queries, int count, const float *x) {
    enum { STEP = SPAN * PANEL };
    int first = INT32_MAX, last = 0, size = padded_head(op), width = round_up(size, STEP);
    for (int q = 0; q < count; q++) first = min(first, queries[q].first), last = max(last, queries[q].last);
    size_t key_panel = panel_bytes(op->format, size), value_panel = panel_bytes(op->format, PAGE);
    _Alignas(LINE) float mixed[TILE * MAX_HEAD], scores[TILE][2 * PAGE]; /* a page's cells may reach into the next */
    Product by_keys = {.inputs = size, .x = x, .stride = size, .sums_stride = 2 * PAGE, .ahead = ahead.past};
    Product by_values = {.stride = 2 * PAGE, .sums_stride = width, .ahead = ahead.past};
    memset(mixed, 0, count * width * sizeof(float));

    for (int start = first / PAGE * PAGE; start <= last; start += PAGE) {
        int begin = max(first - start, 0) / STEP * STEP, end = min(round_up(last - start + 1, SLICE), PAGE);
        int slots[TILE][32], cells[TILE][32], depths[TILE], reach = end;
        for (int q = 0; q < count; q++) {
            depths[q] = list_branch(&queries[q], start, slots[q], cells[q]);
            if (depths[q]) reach = max(reach, round_up(cells[q][depths[q] - 1] + 1, SLICE));
        }
        const char *pages[2] = {find_page(op, row, kv_head, start)};
        if (reach > PAGE) pages[1] = find_page(op, row, kv_head, start + PAGE);
        for (int q = 0; q < count; q++) {
            memset(scores[q], 0, PAGE * sizeof(float));
            if (reach > PAGE) memset(scores[q] + PAGE, 0, PAGE * sizeof(float));
        }
        for (int at = begin; at < reach; at += STEP) {
            by_keys.sums = scores[0] + at;
            multiply_cached(op, count, pages[at / PAGE] + at % PAGE / PANEL * key_panel, SPAN, key_panel, &by_keys);
        }
        for (int q = 0; q < count; q++) {
            float *own = scores[q], *sums = mixed + q * width;
            for (int i = 0; i < depths[q]; i++) own[slots[q][i]] = own[cells[q][i]];
            if (queries[q].selection) hide_unselected(op, &queries[q], own, start, begin, end);
            float shrink = weigh(&queries[q], op->cap, own, start, begin, end);
            for (int at = end; at < reach; at++) own[at] = 0;
            for (int i = depths[q] - 1; i >= 0; i--) {
                float weight = own[slots[q][i]];
                own[slots[q][i]] = 0;
                own[cells[q][i]] = weight;
            }
            for (int at = 0; shrink != 1 && at < size; at += LANES) store(sums + at, load(sums + at) * shrink);
        }
        for (int from = begin; from < reach; from = from / PAGE * PAGE + PAGE) {
            const char *values = pages[from / PAGE] + key_bytes(op) + panel_bytes(op->format, from % PAGE);
            by_values.inputs = min(reach, from / PAGE * PAGE + PAGE) - from, by_values.x = scores[0] + from;
            for (int at = 0; at < size; at += STEP, values += SPAN * value_panel) {
                by_values.sums = mixed + at;
                multiply_cached(op, count, values, (size - at) / PANEL, value_panel, &by_values);
            }
        }
    }
    for (int q = 0; q < count; q++) {
        float share = 1 / queries[q].total;
        for (int at = 0; at < op->inputs; at += LANES)
            store_some(queries[q].out + at, load(mixed + q * width + at) * share, op->inputs - at);
    }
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
                const float *selection = op->span ? op->other + (size_t)t * op->other_stride : NULL;
                int first = first_visible(op, tokens[t]);
                queries[count] = (Query){first, last, sink, op->bias != NULL, out, tokens[t], selection};
            }
        }
        attend_tile(op, tokens[tiling->starts[run]].row, kv_head, queries, count, x);
    }
}

static void attend(const Call *call) {
    const Op *op = call->op;
    const Token *tokens = call->pass->tokens;
    int sharing = op->heads / op->kv_heads, longest = max(TILE / sharing, 1);
    Tiling tiling = {.call = *call, .head_tiles = divide_up(sharing, TILE)};
    int64_t cost = 0;
    for (int t = 0; t < call->count; t++) {
        int follows = t && tokens[t].row == tokens[t - 1].row && own_cell(tokens[t]) == own_cell(tokens[t - 1]) + 1;
        if (!follows || t - tiling.starts[tiling.runs - 1] == longest) tiling.starts[tiling.runs++] = t;
        cost += (int64_t)8 * op->heads * op->inputs * (tokens[t].slot - first_visible(op, tokens[t]) + PANEL);
    }
    tiling.starts[tiling.runs] = call->count;
    int items = op->kv_heads * tiling.runs * tiling.head_tiles;
    share_call(attend_tiles, &tiling, call->pass, items, cost / items);
}
