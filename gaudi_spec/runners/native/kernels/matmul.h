/* Matrix products, split among threads by output channel. */
#pragma once

#include "panel.h"
#include "pool.h"

static void multiply_panels(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    int count = call->count, tiles = divide_up(count, TILE), groups = divide_up(op->inputs, GROUP);
    size_t size = panel_bytes(op->format, op->inputs);
    for (int index = begin; index < end; index++) {
        const char *panel = (const char *)op->weights + index * size;
        _Alignas(LINE) Sums sums[MAX_TOKENS];
        memset(sums, 0, count * sizeof(Sums));
        for (int tile = 0; tile < tiles; tile++) {
            int first = tile_start(tile, count), last = tile_start(tile + 1, count);
            const void *x = is_quantized(op->format) ? (void *)(call->pass->groups + first * groups)
                                                     : (void *)(op->in + (size_t)first * op->in_stride);
            /* Several tiles reread this panel from the cache, and fetch an even share of the next meanwhile. */
            Ahead ahead = just_ahead(panel);
            if (tiles > 1) ahead = (Ahead){(uintptr_t)panel + size + size * tile / tiles, divide_up(256, tiles)};
            multiply_tile(op->format, last - first, panel, op->inputs, x, op->in_stride, ahead, sums + first);
        }
        for (int at = index * PANEL; at < min((index + 1) * PANEL, op->outputs); at += LANES) {
            vf bias = op->bias ? load_some(op->bias + at, op->outputs - at) : splat(0);
            for (int t = 0; t < count; t++) {
                vf y = activate(op->activation, load(sums[t] + at % PANEL) + bias, op->cap);
                combine_into(op->combine, op->out + (size_t)t * op->out_stride + at, y, op->outputs - at);
            }
        }
    }
}

static void matmul(const Call *call) {
    const Op *op = call->op;
    int64_t cost = (int64_t)PANEL * op->inputs * call->count;
    share_call(multiply_panels, call, call->pass, divide_up(op->outputs, PANEL), cost);
}
