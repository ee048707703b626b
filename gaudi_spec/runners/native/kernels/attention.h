/* Attention over the KV cache. The input is a token's query heads. A bias is a sink for each head: a score that takes
   its share of the softmax, and has no value.

   With a `span`, the other input says which groups of so many slots a token sees (select.h).

   Softmax is updated page by page, and a slot that a query cannot see adds an exact zero: the result does not depend
   on which queries share a tile. So a sliding layer's pages can be a ring.

   The slots are cut into parts at multiples of `split`. Each part is summed from nothing, and the parts are merged in
   order. One thread may do them all, or each may be an item of work, and the bits are the same.

   A tree's drafts share tiles too. A query's scores are brought from its ancestors' cells to their slots for the
   softmax, and the weights go back to the cells. Those are in the slots' order, so every sum is that of a chain. */
#pragma once

#include "followers.h"
#include "kv_cache.h"
#include "panel.h"
#include "pool.h"

enum { STEP = SPAN * PANEL, TILES_FOR_A_THREAD = 4 /* with fewer, their parts are shared */ };

/* For tiles whose parts are shared: each part's result, and how many of a tile's parts are there. */
static struct {
    _Alignas(LINE) float results[8 << 20];
    atomic_int finished[TILES_FOR_A_THREAD * MAX_THREADS];
} parts;

/* A tile of queries is some tokens of a row with consecutive cells, times some of the heads that share a key head. */
typedef struct {
    Call call;
    int starts[MAX_TOKENS + 1]; /* of the runs of tokens */
    int items[MAX_TOKENS + 1];  /* of one key head, before each run: an item is a tile, or one part of it */
    int runs, head_tiles, in_parts;
    int most_queries; /* in a tile */
} Tiling;

typedef struct {
    int first, last; /* the slots that it sees */
    int t, channel;  /* where its output goes */
    float sink;
    Token token;
    const float *selection; /* or NULL */
} Query;

/* Of a query, over some slots. A tile's result is TILE of these in a line of their own, then each query's values. */
typedef struct {
    float top, total; /* the highest score, and the sum of the weights relative to that */
} Softmax;

enum { VALUES_AT = LINE / sizeof(float) };
_Static_assert(TILE * sizeof(Softmax) <= LINE, "a result's values follow its softmaxes");

INLINE int value_width(const Op *op) { return round_up(op->inputs, STEP); }
INLINE size_t result_size(const Op *op, int queries) { return VALUES_AT + queries * value_width(op); }
INLINE int part_of(const Op *op, int slot) { return op->split ? slot / op->split : 0; }

INLINE int first_visible(const Op *op, Token token) {
    return op->window ? max((op->anchored ? token.kept : token.slot) - op->window + 1, 0) : 0;
}

INLINE int last_visible(const Call *call, Token token) {
    return call->op->both_ways ? token.kept + call->pass->block - 1 : token.slot;
}

/* Turns a page's scores into weights, and returns the factor by which the earlier pages' weights shrink. */
INLINE float weigh_as(int sees_all, const Query *query, Softmax *softmax, float cap, float *scores, int start,
                      int begin, int end) {
    vf tops = splat(softmax->top), totals = {0};
    for (int at = begin; at < end; at += LANES) {
        vi slots = lane_numbers() + (start + at);
        vf x = cap ? softcap(load(scores + at), cap) : load(scores + at);
        if (!sees_all) x = choose((slots >= query->first) & (slots <= query->last), x, splat(-__builtin_inff()));
        if (cap || !sees_all) store(scores + at, x);
        tops = at_least(x, tops);
    }
    float top = max_lanes(tops), shrink = top == softmax->top ? 1 : exponential(splat(softmax->top - top))[0];
    _Pragma("GCC unroll 4") for (int at = begin; at < end; at += LANES) {
        vf weights = exponential(load(scores + at) - top);
        store(scores + at, weights);
        totals += weights;
    }
    softmax->top = top;
    softmax->total = softmax->total * shrink + sum_lanes(totals);
    return shrink;
}

/* Nearly every page of a long text is seen whole, and gets loops without branches. */
INLINE float weigh(const Query *query, Softmax *softmax, float cap, float *scores, int start, int begin, int end) {
    int sees_all = query->first <= start && start + PAGE - 1 <= query->last;
    if (sees_all && !cap) return weigh_as(1, query, softmax, 0, scores, start, 0, PAGE);
    return weigh_as(sees_all, query, softmax, cap, scores, start, begin, end);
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

/* The tile's queries `x`, over those of the slots from `first` to `last` that are in the part. */
static void attend_part(const Op *op, int kv_head, const Query *queries, int count, const float *x, int first, int last,
                        int part, float *result) {
    int row = queries->token.row, size = padded_head(op), width = value_width(op);
    if (op->split) first = max(first, part * op->split), last = min(last, (part + 1) * op->split - 1);
    size_t key_panel = panel_bytes(op->format, size), value_panel = panel_bytes(op->format, PAGE);
    _Alignas(LINE) float scores[TILE][2 * PAGE]; /* a page's cells may reach into the next */
    Product by_keys = {.inputs = size, .x = x, .stride = size, .sums_stride = 2 * PAGE, .ahead = ahead.past};
    Product by_values = {.stride = 2 * PAGE, .sums_stride = width, .ahead = ahead.past};
    Softmax *softmaxes = (Softmax *)result;
    float *mixed = result + VALUES_AT;
    memset(mixed, 0, count * width * sizeof(float));
    for (int q = 0; q < count; q++) {
        int has_sink = op->bias && part == part_of(op, queries[q].first);
        softmaxes[q] = has_sink ? (Softmax){queries[q].sink, 1} : (Softmax){-FLT_MAX, 0};
    }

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
            UNROLLED (int at = 0; at < PAGE; at += LANES) store(scores[q] + at, splat(0));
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
            float shrink = weigh(&queries[q], &softmaxes[q], op->cap, own, start, begin, end);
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
}

/* Adds a part's result to that of the parts before it, for the queries that see any of it. */
static void merge_part(const Op *op, const Query *queries, int count, int part, const float *result, float *merged) {
    int width = value_width(op);
    for (int q = 0; q < count; q++) {
        Softmax next = ((const Softmax *)result)[q], *softmax = (Softmax *)merged + q;
        const float *from = result + VALUES_AT + q * width;
        float *to = merged + VALUES_AT + q * width;
        if (part == part_of(op, queries[q].first)) {
            *softmax = next;
            memcpy(to, from, width * sizeof(float));
        } else if (part > part_of(op, queries[q].first) && part <= part_of(op, queries[q].last)) {
            float top = larger(softmax->top, next.top);
            vf earlier = exponential(splat(softmax->top - top)), later = exponential(splat(next.top - top));
            *softmax = (Softmax){top, softmax->total * earlier[0] + next.total * later[0]};
            for (int at = 0; at < width; at += LANES)
                store(to + at, fused(load(from + at), later, load(to + at) * earlier));
        }
    }
}

static void write_attended(const Call *call, const Query *queries, int count, const float *merged) {
    const Op *op = call->op;
    for (int q = 0; q < count; q++) {
        float share = 1 / ((const Softmax *)merged)[q].total;
        const float *values = merged + VALUES_AT + q * value_width(op);
        float *out = op->out + (size_t)queries[q].t * op->out_stride + queries[q].channel;
        for (int at = 0; at < op->inputs; at += LANES) store_some(out + at, load(values + at) * share, op->inputs - at);
        if (call->followers) follow_token(call, queries[q].t, queries[q].channel, op->inputs);
    }
}

/* Fills in a tile's queries, and their scaled channels `x`. Returns how many they are. */
static int gather_queries(const Tiling *tiling, int kv_head, int run, int head_tile, Query *queries, float *x) {
    const Op *op = tiling->call.op;
    int sharing = op->heads / op->kv_heads, size = padded_head(op), count = 0;
    for (int t = tiling->starts[run]; t < tiling->starts[run + 1]; t++) {
        Token token = tiling->call.pass->tokens[t];
        const float *selection = op->span ? op->other + (size_t)t * op->other_stride : NULL;
        int first = first_visible(op, token), last = last_visible(&tiling->call, token);
        for (int own = tile_start(head_tile, sharing); own < tile_start(head_tile + 1, sharing); own++, count++) {
            int head = kv_head * sharing + own;
            const float *in = op->in + (size_t)t * op->in_stride + head * op->inputs;
            for (int at = 0; at < size; at += LANES)
                store(x + count * size + at, load_some(in + at, max(op->inputs - at, 0)) * op->scale);
            float sink = op->bias ? op->bias[head] : 0;
            queries[count] = (Query){first, last, t, head * op->inputs, sink, token, selection};
        }
    }
    return count;
}

/* The slots that any token of a run sees. Returns the number of parts that they are in. */
static int find_sight(const Tiling *tiling, int run, int *first, int *last) {
    const Call *call = &tiling->call;
    *first = INT32_MAX, *last = 0;
    for (int t = tiling->starts[run]; t < tiling->starts[run + 1]; t++) {
        *first = min(*first, first_visible(call->op, call->pass->tokens[t]));
        *last = max(*last, last_visible(call, call->pass->tokens[t]));
    }
    return max(part_of(call->op, *last) - part_of(call->op, *first) + 1, 1);
}

static void attend_item(const Tiling *tiling, int item) {
    const Op *op = tiling->call.op;
    int kv_head = item / tiling->items[tiling->runs], within = item % tiling->items[tiling->runs], run = 0, first, last;
    while (within >= tiling->items[run + 1]) run++;
    within -= tiling->items[run];
    int seen = find_sight(tiling, run, &first, &last), items = tiling->in_parts ? seen : 1, head_tile = within / items;

    Query queries[TILE];
    _Alignas(LINE) float x[TILE * MAX_HEAD], own[VALUES_AT + TILE * MAX_HEAD], merged[VALUES_AT + TILE * MAX_HEAD];
    int count = gather_queries(tiling, kv_head, run, head_tile, queries, x), first_part = part_of(op, first);
    if (seen == 1) {
        attend_part(op, kv_head, queries, count, x, first, last, first_part, merged);
    } else if (!tiling->in_parts) {
        for (int part = first_part; part < first_part + seen; part++) {
            attend_part(op, kv_head, queries, count, x, first, last, part, own);
            merge_part(op, queries, count, part, own, merged);
        }
    } else { /* whoever finishes the last part merges them all */
        size_t size = result_size(op, tiling->most_queries);
        float *results = parts.results + (item - within % items) * size;
        attend_part(op, kv_head, queries, count, x, first, last, first_part + within % items,
                    parts.results + item * size);
        atomic_int *finished = &parts.finished[(kv_head * tiling->runs + run) * tiling->head_tiles + head_tile];
        if (++*finished < seen) return;
        RELEASE(*finished, 0);
        for (int i = 0; i < seen; i++) merge_part(op, queries, count, first_part + i, results + i * size, merged);
    }
    write_attended(&tiling->call, queries, count, merged);
}

static void attend_items(const void *context, int begin, int end) {
    for (int item = begin; item < end; item++) attend_item(context, item);
}

/* Returns how many there are, over all the key heads. */
static int number_items(Tiling *tiling, int in_parts) {
    tiling->in_parts = in_parts;
    for (int run = 0, first, last; run < tiling->runs; run++) {
        int each = in_parts ? find_sight(tiling, run, &first, &last) : 1;
        tiling->items[run + 1] = tiling->items[run] + tiling->head_tiles * each;
    }
    return tiling->call.op->kv_heads * tiling->items[tiling->runs];
}

static void attend(const Call *call) {
    const Op *op = call->op;
    const Token *tokens = call->pass->tokens;
    int sharing = op->heads / op->kv_heads, longest = max(TILE / sharing, 1);
    int threads = min(call->pass->threads, MAX_THREADS);
    Tiling tiling = {.call = *call, .head_tiles = divide_up(sharing, TILE)};
    tiling.most_queries = min(TILE, sharing * call->count);
    int64_t cost = 0;
    for (int t = 0; t < call->count; t++) {
        int follows = t && tokens[t].row == tokens[t - 1].row && own_cell(tokens[t]) == own_cell(tokens[t - 1]) + 1;
        if (!follows || t - tiling.starts[tiling.runs - 1] == longest) tiling.starts[tiling.runs++] = t;
        cost += (int64_t)8 * op->heads * op->inputs * (tokens[t].slot - first_visible(op, tokens[t]) + PANEL);
    }
    tiling.starts[tiling.runs] = call->count;
    int items = number_items(&tiling, 0);
    if (threads > 1 && items < TILES_FOR_A_THREAD * threads) {
        items = number_items(&tiling, 1);
        if (items * result_size(op, tiling.most_queries) * sizeof(float) > sizeof parts.results)
            items = number_items(&tiling, 0);
    }
    share_call(attend_items, &tiling, call->pass, items, cost / items);
}
