/* The inner loops: one panel of weights times a tile of tokens.

   A loaded vector of weights serves every token of the tile, and no sum crosses lanes. Each output is accumulated
   in the same order whatever the tile's size, which is why logits do not depend on a window's width. */
#pragma once

#include "vector.h"

#ifndef PREFETCH_BYTES
#define PREFETCH_BYTES 512
#endif

enum { LINE = 64 };

/* What to prefetch. The address moves on by `rate` / 256 bytes for each byte of the panel that is read. */
typedef struct {
    uintptr_t address;
    size_t rate;
} Ahead;

typedef float Sums[PANEL];

INLINE Ahead just_ahead(const void *panel) { return (Ahead){(uintptr_t)panel + PREFETCH_BYTES, 256}; }
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address); }

INLINE void float_tile(Format format, int count, const char *panel, int inputs, const float *x, size_t stride,
                       Ahead ahead, Sums *sums) {
    size_t size = float_bytes(format), step = PANEL * size * ahead.rate / 256;
    vf totals[TILE][COLUMNS];
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < COLUMNS; c++) totals[t][c] = load(sums[t] + c * LANES);
    for (int i = 0; i < inputs; i++, panel += PANEL * size, ahead.address += step) {
        prefetch(ahead.address);
        vf weights[COLUMNS];
        UNROLLED (int c = 0; c < COLUMNS; c++) weights[c] = load_as(format, panel + c * LANES * size);
        UNROLLED (int t = 0; t < count; t++) {
            vf input = splat(x[t * stride + i]);
            UNROLLED (int c = 0; c < COLUMNS; c++) totals[t][c] = fused(weights[c], input, totals[t][c]);
        }
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < COLUMNS; c++) store(sums[t] + c * LANES, totals[t][c]);
}

INLINE vu load_quad(Format format, const char *block, int quad, int column) {
    if (format == INT8) return (vu)load(block + 4 * (quad * PANEL + column * LANES));
    return (vu)load(block + 4 * (quad / 2 * PANEL + column * LANES)) >> (quad % 2 * 4) & 0x0f0f0f0f;
}

/* x is [groups][count]. The float sums stay in memory, which leaves the registers to the integer ones. */
INLINE void quantized_tile(Format format, int count, const char *block, int inputs, const Group *x, Ahead ahead,
                           Sums *sums) {
    size_t size = block_bytes(format), step = LINE * ahead.rate / 256, stride = size * ahead.rate / 256;
    for (int left = inputs; left > 0; left -= GROUP, block += size, x += count, ahead.address += stride) {
        vu dots[TILE][COLUMNS];
        uintptr_t address = ahead.address;
        UNROLLED (int t = 0; t < count; t++)
            UNROLLED (int c = 0; c < COLUMNS; c++) dots[t][c] = splat_bits(x[t].offset);
        UNROLLED (int quad = 0; quad < GROUP / 4; quad++) {
            if (format == INT8 || quad % 2 == 0) prefetch(address), address += step;
            vu weights[COLUMNS];
            UNROLLED (int c = 0; c < COLUMNS; c++) weights[c] = load_quad(format, block, quad, c);
            UNROLLED (int t = 0; t < count; t++) {
                uint32_t values;
                memcpy(&values, x[t].values + 4 * quad, sizeof values);
                UNROLLED (int c = 0; c < COLUMNS; c++) dots[t][c] = dot_add(dots[t][c], weights[c], values);
            }
        }
        prefetch(address);
        UNROLLED (int c = 0; c < COLUMNS; c++) {
            vf scales = load_f16(block + size - 2 * (PANEL - c * LANES));
            UNROLLED (int t = 0; t < count; t++) {
                float *sum = sums[t] + c * LANES;
                store(sum, fused(dot_total(dots[t][c]), scales * x[t].scale, load(sum)));
            }
        }
    }
}

INLINE void tile_of(Format format, int count, const void *panel, int inputs, const void *x, size_t stride, Ahead ahead,
                    Sums *sums) {
    if (count > TILE) __builtin_unreachable();
    if (is_quantized(format)) quantized_tile(format, count, panel, inputs, x, ahead, sums);
    else float_tile(format, count, panel, inputs, x, stride, ahead, sums);
}

/* Each format and tile size gets a loop of its own, with its sums in registers. */
#define FOR_SIZE(format, size) \
    case size: tile_of(format, size, panel, inputs, x, stride, ahead, sums); break;
#define FOR_FORMAT(format)                                                              \
    case format:                                                                        \
        switch (count) {                                                                \
            FOR_SIZE(format, 1) FOR_SIZE(format, 2) FOR_SIZE(format, 3) FOR_SIZE(format, 4) \
            FOR_SIZE(format, 5) FOR_SIZE(format, 6) FOR_SIZE(format, 7) FOR_SIZE(format, 8) \
        }                                                                               \
        break;

/* sums[t] += panel x[t], for `count` <= TILE tokens. x is floats, `stride` apart, or groups. */
__attribute__((noinline)) static void multiply_tile(Format format, int count, const void *panel, int inputs,
                                                    const void *x, size_t stride, Ahead ahead, Sums *sums) {
    switch (format) { FOR_FORMAT(F32) FOR_FORMAT(F16) FOR_FORMAT(BF16) FOR_FORMAT(INT8) FOR_FORMAT(INT4) }
}

/* Tokens are dealt evenly to as few tiles as hold them. */
INLINE int tile_start(int tile, int count) { return tile * count / divide_up(count, TILE); }
