/* The KV cache. What STORE keeps is its other input: a token's key heads, then its value heads.

   A layer's cache is [rows][kv_heads][pages]. A page holds keys as panels of slots, [PAGE / PANEL][channels][PANEL],
   then values as panels of channels, [channels / PANEL][PAGE][PANEL]. So both of attention's products are the matrix
   kernel's, and a head's past is one stream. */
#pragma once

#include <float.h>

#include "pool.h"
#include "vector.h"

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

INLINE void store_head_as(Format format, const Op *op, Token token, int head, const float *from) {
    int cell = own_cell(token), channels = op->inputs, is_value = head >= op->kv_heads;
    size_t size = float_bytes(format);
    char *page = find_page(op, token.row, head - is_value * op->kv_heads, cell);
    char *keys = page + key_offset(op, format, cell, 0);
    for (int at = 0; at < channels; at += LANES) {
        char lanes[sizeof(vf)];
        int left = channels - at;
        store_finite(format, is_value ? page + value_offset(op, format, cell, at) : lanes, load_some(from + at, left));
        if (is_value) continue;
        for (int i = 0; i < min(LANES, left); i++) memcpy(keys + (at + i) * PANEL * size, lanes + i * size, size);
    }
}

/* The heads are counted through the keys and on through the values. */
static void store_heads(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (int head = begin; head < end; head++) {
        for (int t = 0; t < call->count; t++) {
            const float *from = op->other + (size_t)t * op->other_stride + head * op->inputs;
            Token token = call->pass->tokens[t];
            op->format == F32 ? store_head_as(F32, op, token, head, from) : store_head_as(F16, op, token, head, from);
        }
    }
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
    share_call(store_heads, call, call->pass, 2 * call->op->kv_heads, (int64_t)128 * call->op->inputs * call->count);
}
