/* Matrix products, split among threads by output channel. */
#pragma once

#include "experts.h"
#include "panel.h"
#include "pool.h"

static void multiply_panels(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    int count = call->count, tiles = divide_up(count, TILE), groups = divide_up(op->inputs, GROUP);
    for (int item = begin; item < end; item++) {
        int index = call->pass->panels ? call->pass->panels[item] : item;
        Panel panel = find_panel(op->weights, op->format, op->outputs, op->inputs, index);
        Product product = {panel, groups * GROUP, .stride = op->in_stride, .ahead = PREFETCH_BYTES};
        _Alignas(LINE) Sums sums[MAX_TOKENS];
        memset(sums, 0, count * sizeof(Sums));
        prefetch(panel.scales, LINE);
        for (int tile = 0, first = 0, last; tile < tiles; tile++, first = last) {
            last = tile_start(tile + 1, count);
            product.x = panel.scales ? (void *)(call->pass->groups + first * groups) : op->in + first * product.stride;
            if (tiles > 1) { /* they reread this panel from the cache, and each fetches its share of the next */
                product.ahead = groups * panel.group * (tiles + tile) / tiles;
                product.lag = panel.group * (tiles - 1) / tiles;
            }
            multiply_tile(op->format, last - first, &product, sums + first);
        }
        for (int at = index * PANEL; at < min((index + 1) * PANEL, op->outputs); at += LANES) {
            vf scale = panel.scales ? load(panel.scales + at % PANEL) : splat(1);
            vf bias = op->bias ? load_some(op->bias + at, op->outputs - at) : splat(0);
            for (int t = 0; t < count; t++) {
                vf y = activate(op->activation, load(sums[t] + at % PANEL) * scale + bias, op->cap) * op->scale;
                combine_into(op->combine, op->out + (size_t)t * op->out_stride + at, y, op->outputs - at);
            }
        }
    }
}

static void matmul(const Call *call) {
    const Op *op = call->op;
    int panels = call->pass->panels ? call->pass->listed : divide_up(op->outputs, PANEL);
    share_batches(multiply_panels, call, panels, (int64_t)PANEL * op->inputs);
}
