/* Packs a checkpoint's matrix. A lane is an output channel, so every instruction set writes the same bytes, unless
   errors are fed back. */
#pragma once

#include "feedback.h"
#include "pool.h"
#include "quantize.h"

typedef struct {
    const char *source;
    char *packed;
    const float *importance;             /* for int4: what an error costs at each input, or NULL for the same at all */
    const int32_t *order;                /* with the next, a `Feedback` for each span of inputs, or NULL for none */
    const float *shares;
    int64_t output_stride, input_stride; /* of the source, in elements */
    int32_t source_format, format;       /* the same, unless the matrix is to be quantized */
    int32_t inputs, outputs;
    int32_t first, last; /* the panels to write */
    int32_t span;        /* whole groups; the last span may be shorter */
} Packing;

INLINE void gather_as(Format order, const Packing *job, int panel, int at, char *to) {
    size_t size = float_bytes(order), step = job->input_stride * size;
    int channels = min(PANEL, job->outputs - panel * PANEL), count = min(GROUP, job->inputs - at);
    if (channels < PANEL || count < GROUP) memset(to, 0, GROUP * PANEL * size);
    for (int channel = 0; channel < channels; channel++) {
        const char *from = job->source + (panel * PANEL + channel) * job->output_stride * size + at * step;
        prefetch(from, 4 * GROUP * step);
        _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)
            memcpy(to + place_in_slice(order, i, channel) * size, from + i * step, size);
    }
}

/* Copies the group at input `at`, padded with zeros, as four slices: bf16 ones, or plain [GROUP][PANEL]. */
static void gather(const Packing *job, int panel, int at, char *to) {
    if (job->format == BF16) gather_as(BF16, job, panel, at, to);
    else if (job->source_format == F32) gather_as(F32, job, panel, at, to);
    else gather_as(F16, job, panel, at, to);
}

static void gather_floats(const Packing *job, int panel, int at, Block block) {
    char gathered[sizeof(Block)];
    gather(job, panel, at, gathered);
    size_t size = float_bytes(job->source_format);
    for (int c = 0; c < COLUMNS; c++)
        for (int i = 0; i < GROUP; i++)
            block[c][i] = load_as(job->source_format, gathered + (i * PANEL + c * LANES) * size);
}

/* The finest step that keeps the bounds of quantize.h, with a margin for the rounding of floats. */
static vf int8_step(const vf *w) {
    vf top = {0}, squares[2] = {{0}, {0}};
    UNROLLED (int i = 0; i < GROUP; i++) {
        top = at_least(absolute(w[i]), top);
        squares[i / 2 % 2] += w[i] * w[i];
    }
    vf lengths = at_least(squares[0], squares[1]);
    for (int i = 0; i < LANES; i++) lengths[i] = __builtin_sqrtf(lengths[i]);
    return at_least(top / MAX_VALUE, lengths / MAX_LENGTH) * 1.0001f + (squares[0] + squares[1]) * 0.0f;
}

/* The extreme weight is tried at levels around -8 and around 7. Each trial's step is refitted to the levels that it
   gives, by least squares, and the one that leaves the least error wins. */
static vf int4_step(const vf *w, const float *importance) {
    static const float levels[] = {-8, -8.4f, -7.6f, -8.8f, -7.2f, -9.3f, -6.8f, 7, 7.5f};
    vf extreme = {0}, best = {0}, best_fit = {0};
    for (int i = 0; i < GROUP; i++) {
        extreme = choose(absolute(w[i]) > absolute(extreme), w[i], extreme);
        best += w[i] * 0.0f;
    }
    for (size_t trial = 0; trial < sizeof levels / sizeof *levels; trial++) {
        vf inverse = levels[trial] * reciprocal(extreme), products = {0}, squares = {0};
        for (int i = 0; i < GROUP; i++) {
            vf level = int4_level(w[i], inverse), weighted = importance ? level * importance[i] : level;
            products += weighted * w[i];
            squares += weighted * level;
        }
        vf step = products * reciprocal(squares), fit = step * products;
        best = choose(fit > best_fit, step, best);
        best_fit = at_least(fit, best_fit);
    }
    return best;
}

static void write_levels(Format format, const vf *w, vf step, const Panel *panel, int at, int column) {
    vf inverse = reciprocal(step);
    int zero = zero_point(format);
    for (int first = 0; first < GROUP; first += SLICE) {
        vu quads[2] = {{0}, {0}};
        UNROLLED (int i = 0; i < SLICE; i++) {
            vu level = (vu)(clamp(w[first + i] * inverse, -zero, zero - 1) + (ROUNDER + zero)) & 0xff;
            quads[i / 4] |= level << (i % 4 * 8);
        }
        char *to = find_slice(panel, at + first) + column * sizeof(vu);
        store(to, (vf)(format == INT8 ? quads[0] : quads[0] | quads[1] << 4));
        if (format == INT8) store(to + LINE, (vf)quads[1]);
    }
}

/* Writes a panel's scales and factors, and gives the steps that they come to. */
static void choose_steps(const Packing *job, int index, const Panel *panel, vf steps[][COLUMNS]) {
    int groups = divide_up(job->inputs, GROUP);
    vf scales[COLUMNS] = {{0}}, damage[COLUMNS] = {{0}};
    for (int group = 0; group < groups; group++) {
        Block block;
        gather_floats(job, index, group * GROUP, block);
        const float *importance = job->importance ? job->importance + group * GROUP : NULL;
        for (int c = 0; c < COLUMNS; c++) {
            steps[group][c] = job->format == INT8 ? int8_step(block[c]) : int4_step(block[c], importance);
            scales[c] = at_least(absolute(steps[group][c]) / MAX_VALUE, scales[c]);
            damage[c] += steps[group][c] * 0.0f; /* a NaN or an infinity among the weights reaches the output */
        }
    }
    for (int c = 0; c < COLUMNS; c++) {
        store(panel->scales + c * LANES, scales[c] + damage[c]);
        for (int group = 0; group < groups; group++) {
            vf ideal = steps[group][c] * reciprocal(scales[c]);
            /* An int8 step may only grow, or the bounds would be lost. */
            vf factors = nearest(clamp(job->format == INT8 ? ideal + 0.5f : ideal, -MAX_VALUE, MAX_VALUE));
            for (int i = 0; i < LANES; i++) panel->factors[group * PANEL + c * LANES + i] = (int8_t)factors[i];
            steps[group][c] = factors * scales[c];
        }
    }
}

static void quantize_panel(const Packing *job, int index, const Panel *panel) {
    int groups = divide_up(job->inputs, GROUP), span = job->shares ? job->span / GROUP : 1;
    vf steps[groups][COLUMNS];
    choose_steps(job, index, panel, steps);
    for (int first = 0; first < groups; first += span) {
        int count = min(span, groups - first), at = first * GROUP;
        Block blocks[count];
        for (int g = 0; g < count; g++) gather_floats(job, index, at + g * GROUP, blocks[g]);
        if (job->shares) {
            Feedback feedback = {job->order + at, job->shares + (size_t)at * job->span, count * GROUP};
            for (int c = 0; c < COLUMNS; c++) feed_back(feedback, blocks, steps + first, c);
        }
        for (int g = 0; g < count; g++)
            for (int c = 0; c < COLUMNS; c++)
                write_levels(job->format, blocks[g][c], steps[first + g][c], panel, at + g * GROUP, c);
    }
}

static void copy_panel(const Packing *job, int index, const Panel *panel) {
    for (int at = 0; at < job->inputs; at += GROUP) {
        char gathered[sizeof(Block)];
        gather(job, index, at, gathered);
        for (int plane = 0; plane < PLANES; plane++)
            memcpy(find_slice(panel, at + plane * SLICE), gathered + plane * panel->group, panel->group);
    }
}

static void pack_panels(const void *context, int begin, int end) {
    const Packing *job = context;
    for (int index = job->first + begin; index < job->first + end; index++) {
        Panel panel = find_panel(job->packed, job->format, job->outputs, job->inputs, index);
        is_quantized(job->format) ? quantize_panel(job, index, &panel) : copy_panel(job, index, &panel);
    }
}

/* Four-bit weights whose codes are chosen already, padded to whole panels and groups. */
typedef struct {
    const uint8_t *codes;           /* [outputs][inputs] */
    const int8_t *factors, *shifts; /* [outputs][groups] */
    const float *scales;            /* [outputs] */
    const int8_t *table;            /* the level of each code */
    char *packed;
    int32_t format, inputs, outputs;
} Coding;

static void pack_coded_panels(const void *context, int begin, int end) {
    const Coding *job = context;
    size_t groups = job->inputs / GROUP;
    for (size_t index = begin; index < (size_t)end; index++) {
        Panel panel = find_panel(job->packed, job->format, job->outputs, job->inputs, index);
        memcpy(panel.scales, job->scales + index * PANEL, PANEL * sizeof(float));
        for (int code = 0; job->format == INT4_CODED && code < 16; code++)
            panel.extra[code] = (int8_t)(job->table[code] + zero_point(INT4_CODED));
        for (size_t group = 0; group < groups; group++) {
            for (int channel = 0; channel < PANEL; channel++) {
                size_t from = (index * PANEL + channel) * groups + group;
                panel.factors[group * PANEL + channel] = job->factors[from];
                if (job->format == INT4_SHIFTED) panel.extra[group * PANEL + channel] = job->shifts[from];
                UNROLLED (int at = 0; at < GROUP; at += SLICE) {
                    uint32_t quads[2];
                    memcpy(quads, job->codes + from * GROUP + at, sizeof quads);
                    quads[0] |= quads[1] << 4;
                    memcpy(find_slice(&panel, group * GROUP + at) + channel * sizeof *quads, quads, sizeof *quads);
                }
            }
        }
    }
}
