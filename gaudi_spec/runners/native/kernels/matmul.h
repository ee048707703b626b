/* Matrix products, split among threads by output channel. */
#pragma once

#include "experts.h"
#include "panel.h"
#include "pool.h"

INLINE int count_panels(const Call *call) {
    return call->pass->panels ? call->pass->listed : divide_up(call->op->outputs, PANEL);
}

/* Tiles of floats reread their panels from the cache, and each fetches its share of the next ones. */
static void multiply_floats(const Call *call, Product product) {
    const Op *op = call->op;
    int tiles = divide_up(call->count, TILE);
    size_t group = product.panels->group, length = product.inputs / GROUP * group;
    float *sums = product.sums;
    for (int tile = 0, first = 0, last; tile < tiles; tile++, first = last) {
        last = tile_start(tile + 1, call->count);
        product.x = op->in + first * product.stride;
        product.sums = sums + first * product.sums_stride;
        if (tiles > 1) {
            product.ahead = length * (tiles + tile) / tiles;
            product.lag = group * (tiles - 1) / tiles;
        }
        multiply_tile(op->format, last - first, &product);
    }
}

static void write_outputs(const Call *call, int index, const float *scales, const float *sums) {
    const Op *op = call->op;
    for (int at = index * PANEL; at < min((index + 1) * PANEL, op->outputs); at += LANES) {
        vf scale = scales ? load(scales + at % PANEL) : splat(1);
        vf bias = op->bias ? load_some(op->bias + at, op->outputs - at) : splat(0);
        for (int t = 0; t < call->count; t++) {
            vf y = load(sums + t * SPAN * PANEL + at % PANEL) * scale + bias;
            y = activate(op->activation, y, op->cap) * op->scale;
            combine_into(op->combine, op->out + (size_t)t * op->out_stride + at, y, op->outputs - at);
        }
    }
}

/* An item has a panel from each of SPAN equal parts of the matrix, so that each part is read as one stream. */
static void multiply_panels(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    int panels = count_panels(call), part = divide_up(panels, SPAN);
    _Alignas(LINE) float sums[MAX_TOKENS * SPAN * PANEL];
    Product product = {.inputs = round_up(op->inputs, GROUP), .x = call->pass->groups, .sums = sums,
                       .stride = op->in_stride, .sums_stride = SPAN * PANEL, .ahead = ahead.weights};
    for (int item = begin; item < end; item++) {
        int indices[SPAN];
        for (int p = 0; p < SPAN; p++) {
            int place = min(item + p * part, panels - 1);
            indices[p] = call->pass->panels ? call->pass->panels[place] : place;
            product.panels[p] = find_panel(op->weights, op->format, op->outputs, op->inputs, indices[p]);
            prefetch(product.panels[p].scales, LINE);
        }
        memset(sums, 0, call->count * SPAN * PANEL * sizeof(float));
        is_quantized(op->format) ? multiply_tile(op->format, call->count, &product) : multiply_floats(call, product);
        for (int p = 0; p < SPAN && item + p * part < panels; p++)
            write_outputs(call, indices[p], product.panels[p].scales, sums + p * PANEL);
    }
}

static void matmul(const Call *call) {
    share_batches(multiply_panels, call, divide_up(count_panels(call), SPAN), (int64_t)SPAN * PANEL * call->op->inputs);
}
