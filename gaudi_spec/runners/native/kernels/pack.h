/* Turns a checkpoint's matrix into panels. A lane is an output channel, so every instruction set writes the same bytes. */
#pragma once

#include "pool.h"
#include "quantize.h"

typedef struct {
    const char *source;
    char *packed;
    int64_t output_stride, input_stride; /* of the source, in elements */
    int32_t source_format, format;       /* the same, unless the matrix is to be quantized */
    int32_t inputs, outputs;
} Packing;

INLINE void gather_sized(size_t size, const Packing *job, int panel, int at, int count, char *to) {
    size_t step = job->input_stride * size;
    for (int channel = 0; channel < min(PANEL, job->outputs - panel * PANEL); channel++) {
        const char *from = job->source + (panel * PANEL + channel) * job->output_stride * size + at * step;
        prefetch((uintptr_t)from + 4 * GROUP * step);
        _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)
            memcpy(to + (i * PANEL + channel) * size, from + i * step, size);
    }
}

/* Copies `count` inputs of a panel's channels to [count][PANEL]. */
static void gather(const Packing *job, int panel, int at, int count, char *to) {
    job->source_format == F32 ? gather_sized(4, job, panel, at, count, to) : gather_sized(2, job, panel, at, count, to);
}

INLINE vf reciprocal(vf x) { return choose(x == 0.0f, splat(0), 1.0f / x); }

/* The finest scale that keeps the bounds of quantize.h, raised so that it still does once it is an f16. */
static vf int8_scale(const vf *w) {
    vf top = {0}, squares[2] = {{0}, {0}};
    for (int i = 0; i < GROUP; i++) {
        top = at_least(absolute(w[i]), top);
        squares[i / 2 % 2] += w[i] * w[i];
    }
    vf lengths = at_least(squares[0], squares[1]);
    for (int i = 0; i < LANES; i++) lengths[i] = __builtin_sqrtf(lengths[i]);
    return at_least(top / MAX_VALUE, lengths / MAX_LENGTH) * (1 + 0x1p-10f) + 0x1p-24f;
}

/* The extreme weight is tried at levels around -8 and around 7. Each trial's scale is refitted to the levels that it
   gives, by least squares, and the one that leaves the least error wins. */
static vf int4_scale(const vf *w) {
    static const float levels[] = {-8, -8.4f, -7.6f, -8.8f, -7.2f, -9.3f, -6.8f, 7, 7.5f};
    vf extreme = {0}, best = {0}, best_fit = {0};
    for (int i = 0; i < GROUP; i++) extreme = choose(absolute(w[i]) > absolute(extreme), w[i], extreme);
    for (size_t trial = 0; trial < sizeof levels / sizeof *levels; trial++) {
        vf inverse = levels[trial] * reciprocal(extreme), products = {0}, squares = {0};
        for (int i = 0; i < GROUP; i++) {
            vf level = nearest(clamp(w[i] * inverse, -8, 7));
            products += level * w[i];
            squares += level * level;
        }
        vf scale = products * reciprocal(squares), fit = scale * products;
        best = choose(fit > best_fit, scale, best);
        best_fit = at_least(fit, best_fit);
    }
    return best;
}

static void quantize_column(Format format, const vf *w, char *block, int column) {
    char *stored = block + block_bytes(format) - 2 * (PANEL - column * LANES);
    store_f16(stored, clamp(format == INT8 ? int8_scale(w) : int4_scale(w), -F16_MAX, F16_MAX));
    vf inverse = reciprocal(load_f16(stored));
    int zero = zero_point(format);
    vu quads[GROUP / 4] = {{0}};
    UNROLLED (int i = 0; i < GROUP; i++) {
        vu level = (vu)(clamp(w[i] * inverse, -zero, zero - 1) + (ROUNDER + zero)) & 0xff;
        quads[i / 4] |= level << (i % 4 * 8);
    }
    for (int line = 0; line < (format == INT8 ? GROUP / 4 : GROUP / 8); line++) {
        vu bytes = format == INT8 ? quads[line] : quads[2 * line] | quads[2 * line + 1] << 4;
        store(block + 4 * (line * PANEL + column * LANES), (vf)bytes);
    }
}

static void pack_panels(const void *context, int begin, int end) {
    const Packing *job = context;
    size_t size = float_bytes(job->source_format);
    for (int panel = begin; panel < end; panel++) {
        for (int at = 0; at < job->inputs; at += GROUP) {
            char *to = job->packed + panel * panel_bytes(job->format, job->inputs) + panel_bytes(job->format, at);
            char gathered[GROUP * PANEL * sizeof(float)];
            int count = min(GROUP, job->inputs - at);
            if (count < GROUP || (panel + 1) * PANEL > job->outputs) memset(gathered, 0, sizeof gathered);
            gather(job, panel, at, count, gathered);
            if (!is_quantized(job->format)) {
                memcpy(to, gathered, count * PANEL * size);
                continue;
            }
            for (int column = 0; column < COLUMNS; column++) {
                vf w[GROUP];
                for (int i = 0; i < GROUP; i++)
                    w[i] = load_as(job->source_format, gathered + (i * PANEL + column * LANES) * size);
                quantize_column(job->format, w, to, column);
            }
        }
    }
}
