/* Matrix products, split among threads by output channel. */
#pragma once

#include "experts.h"
#include "followers.h"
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

/* `width` is how many of the panel's outputs there are. */
INLINE void write_as(Activation activation, Combine combine, int width, const Call *call, int index,
                     const float *scales, const float *sums) {
    const Op *op = call->op;
    /* In locals, since for all that the compiler knows, a store may change the operation. */
    size_t count = call->count, stride = op->out_stride;
    float cap = op->cap, factor = op->scale, *out = op->out + index * PANEL;
    vf scale[COLUMNS], bias[COLUMNS];
    UNROLLED (int c = 0; c < COLUMNS; c++) {
        int left = width - c * LANES;
        scale[c] = scales ? load(scales + c * LANES) : splat(1);
        bias[c] = op->bias && left > 0 ? load_some(op->bias + index * PANEL + c * LANES, left) : splat(0);
    }
    for (size_t t = 0; t < count; t++) {
        UNROLLED (int c = 0; c < COLUMNS; c++) {
            vf y = activate(activation, load(sums + t * SPAN * PANEL + c * LANES) * scale[c] + bias[c], cap) * factor;
            if (c * LANES < width) combine_into(combine, out + t * stride + c * LANES, y, width - c * LANES);
        }
    }
}

/* The usual cases get loops without branches, since a small model's products are short. */
__attribute__((noinline)) static void write_outputs(const Call *call, int index, const float *scales,
                                                    const float *sums) {
    int activation = call->op->activation, combine = call->op->combine, width = call->op->outputs - index * PANEL;
#define IF_USUAL(usual_activation, usual_combine)                                     \
    if (width >= PANEL && activation == usual_activation && combine == usual_combine) \
        write_as(usual_activation, usual_combine, PANEL, call, index, scales, sums);  \
    else
    IF_USUAL(IDENTITY, SET) IF_USUAL(IDENTITY, ADD) IF_USUAL(IDENTITY, MULTIPLY) IF_USUAL(SILU, SET)
    write_as(activation, combine, min(width, PANEL), call, index, scales, sums);
#undef IF_USUAL
}

/* An item has a panel from each of SPAN equal parts of the matrix, so that each part is read as one stream. */
static void multiply_panels(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    int panels = count_panels(call), part = divide_up(panels, SPAN);
    _Alignas(LINE) float sums[MAX_TOKENS * SPAN * PANEL];
    Product product = {.inputs = round_up(op->inputs, GROUP), .x = groups_of(call), .sums = sums,
                       .stride = op->in_stride, .sums_stride = SPAN * PANEL, .ahead = ahead.weights};
    for (int item = begin; item < end; item++) {
        int indices[SPAN];
        for (int p = 0; p < SPAN; p++) {
            int place = min(item + p * part, panels - 1);
            indices[p] = call->pass->panels ? call->pass->panels[place] : place;
            product.panels[p] = find_panel(op->weights, op->format, op->outputs, op->inputs, indices[p]);
            prefetch(product.panels[p].scales, LINE);
        }
        for (int t = 0; t < call->count; t++) {
            float *own = sums + t * SPAN * PANEL;
            FORGET(own); /* or this becomes a string instruction, which is slow to start */
            UNROLLED (int c = 0; c < WIDE; c++) store(own + c * LANES, splat(0));
            /* Another core has probably read these outputs' lines last. */
            UNROLLED (int p = 0; p < SPAN; p++)
                __builtin_prefetch(op->out + (size_t)t * op->out_stride + indices[p] * PANEL, 1);
        }
        is_quantized(op->format) ? multiply_tile(op->format, call->count, &product) : multiply_floats(call, product);
        for (int p = 0; p < SPAN && item + p * part < panels; p++)
            write_outputs(call, indices[p], product.panels[p].scales, sums + p * PANEL);
    }
}

/* A gate's product may be followed by the one that it multiplies. */
INLINE int count_products(const Call *call) { return 1 + (call->followers && call->op[1].kind == MATMUL); }

static void multiply_and_follow(const void *context, int begin, int end) {
    const Call *call = context;
    int panels = count_panels(call), part = divide_up(panels, SPAN), products = count_products(call);
    for (int i = 0; i < products; i++) {
        Call one = call_of(call->op + i, call->pass, call->count);
        multiply_panels(&one, begin, end);
    }
    for (int item = begin; call->followers >= products && item < end; item++)
        for (int panel = item; panel < panels; panel += part) finish_panel(call, panel);
}

static void matmul(const Call *call) {
    int64_t cost = (int64_t)SPAN * PANEL * call->op->inputs;
    share_batches(multiply_and_follow, call, divide_up(count_panels(call), SPAN), cost);
}
