/* The operations that treat each token alone: embedding, norms, scaling and RoPE. */
#pragma once

#include "pool.h"
#include "vector.h"

/* The weights of `row` for LANES inputs from `at`, read back from a packed matrix. */
static vf unpack(const Op *op, int row, int at) {
    Panel panel = find_panel(op->weights, op->format, op->outputs, op->inputs, row / PANEL);
    int channel = row % PANEL;
    size_t size = float_bytes(op->format);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) {
        const uint8_t *slice = (const uint8_t *)find_slice(&panel, at + i);
        int place = (at + i) % SLICE, second = place / 4, within = 4 * channel + place % 4;
        if (panel.scales) {
            uint8_t code = op->format == INT8 ? slice[second * 4 * PANEL + within] : slice[within] >> (second * 4) & 15;
            lanes[i] = (op->format == INT4_CODED ? (uint8_t)panel.extra[code] : code) - zero_point(op->format);
        } else {
            memcpy((char *)lanes + i * size, slice + place_in_slice(op->format, place, channel) * size, size);
        }
    }
    if (!panel.scales) return load_as(op->format, lanes);
    int group = at / GROUP * PANEL + channel, shift = op->format == INT4_SHIFTED ? panel.extra[group] * SHIFT_UNIT : 0;
    return load(lanes) * (panel.factors[group] * panel.scales[channel]) + shift * panel.scales[channel];
}

static void embed_tokens(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    for (int t = begin; t < end; t++) {
        int row = op->kind == POSITION ? call->pass->tokens[t].slot : call->pass->tokens[t].id;
        float *out = op->out + (size_t)t * op->out_stride;
        for (int at = 0; at < op->inputs; at += LANES)
            combine_into(op->combine, out + at, unpack(op, row, at) * op->scale, op->inputs - at);
    }
}

INLINE void normalize(const Op *op, const float *gains, const float *in, float *out) {
    int size = op->inputs;
    vf sums = {0}, squares = {0};
    if (op->centered)
        for (int at = 0; at < size; at += LANES) sums += load_some(in + at, size - at);
    float mean = sum_lanes(sums) / size;
    for (int at = 0; at < size; at += LANES) {
        vf x = choose(lane_numbers() < size - at, load_some(in + at, size - at) - mean, splat(0));
        squares += x * x;
    }
    float scale = op->scale / __builtin_sqrtf(sum_lanes(squares) / size + op->epsilon);
    for (int at = 0; at < size; at += LANES) {
        vf y = (load_some(in + at, size - at) - mean) * scale;
        if (gains) y *= load_some(gains + at, size - at);
        if (op->bias) y += load_some(op->bias + at, size - at);
        combine_into(op->combine, out + at, y, size - at);
    }
}

/* With a `span`, each head has gains of its own. */
static void normalize_tokens(const void *context, int begin, int end) {
    const Op *op = ((const Call *)context)->op;
    for (size_t t = begin; t < (size_t)end; t++)
        for (int at = 0; at < op->heads * op->inputs; at += op->inputs) {
            const float *gains = op->span ? (const float *)op->weights + at : op->weights;
            normalize(op, gains, op->in + t * op->in_stride + at, op->out + t * op->out_stride + at);
        }
}

/* Multiplies by the one weight if there is one, and each head by its number in the other input if there is that. */
static void scale_tokens(const void *context, int begin, int end) {
    const Op *op = ((const Call *)context)->op;
    float common = op->weights ? *(const float *)op->weights : 1;
    for (size_t t = begin; t < (size_t)end; t++) {
        for (int head = 0; head < op->heads; head++) {
            const float *in = op->in + t * op->in_stride + head * op->inputs;
            float *out = op->out + t * op->out_stride + head * op->inputs;
            float factor = op->other ? common * op->other[t * op->other_stride + head] : common;
            for (int at = 0; at < op->inputs; at += LANES)
                combine_into(op->combine, out + at, load_some(in + at, op->inputs - at) * factor, op->inputs - at);
        }
    }
}

/* Rotates `outputs` channels of each head in place. A line of the table is cosines, then sines. */
static void rotate_tokens(const void *context, int begin, int end) {
    const Call *call = context;
    const Op *op = call->op;
    int half = op->outputs / 2;
    for (int t = begin; t < end; t++) {
        const float *table = (const float *)op->weights + (size_t)call->pass->tokens[t].angles * op->outputs;
        for (int at = 0; at < half; at += LANES) {
            int left = half - at;
            vf cosines = load_some(table + at, left), sines = load_some(table + half + at, left);
            float *x = op->out + (size_t)t * op->out_stride + at;
            for (int head = 0; head < op->heads; head++, x += op->inputs) {
                vf first = load_some(x, left), second = load_some(x + op->span, left);
                store_some(x, first * cosines - second * sines, left);
                store_some(x + op->span, second * cosines + first * sines, left);
            }
        }
    }
}

static void each_token(Work *work, const Call *call) {
    share_call(work, call, call->pass, call->count, (int64_t)16 * call->op->inputs * max(call->op->heads, 1));
}
