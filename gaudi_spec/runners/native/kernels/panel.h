/* The inner loops: one panel of weights times a tile of tokens.

   A loaded vector of weights serves every token of the tile, and no sum crosses lanes. Each output is accumulated
   in the same order whatever the tile's size, which is why logits do not depend on a window's width. */
#pragma once

#include "vector.h"

/* How far ahead in each plane and in the KV cache, and into which caches. The first Zen keeps few misses in flight, so
   a longer distance slows it down, and it gains from weights passing by its small L2. On Zen 3 a plain step takes a
   sixth less time at 256 than at 1024. */
#if defined(__tune_znver1__)
enum { PREFETCH_BYTES = 512, PAST_PREFETCH_BYTES = 1024, PREFETCH_LOCALITY = 0 };
#elif defined(__tune_znver3__) && !defined(WITH_AVX512) /* older compilers take later Zens for this one */
enum { PREFETCH_BYTES = 256, PAST_PREFETCH_BYTES = 2048, PREFETCH_LOCALITY = 3 };
#else
enum { PREFETCH_BYTES = 1024, PAST_PREFETCH_BYTES = 2048, PREFETCH_LOCALITY = 3 };
#endif

enum { LINE = 64 };

typedef float Sums[PANEL];

typedef struct {
    Panel panel;
    int inputs;    /* a multiple of SLICE, and of GROUP if it is quantized */
    const void *x; /* floats, [tokens][stride], or groups, [groups][tokens] */
    size_t stride;
    size_t ahead, lag; /* prefetch this far ahead in each plane, and `lag` less after each group */
} Product;

INLINE void prefetch(const void *base, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + offset), 0, PREFETCH_LOCALITY);
}

/* A column of the weights for one of a pair of inputs. */
INLINE vf load_column(Format format, const char *pair, int second, int column) {
    if (format != BF16) return load_as(format, pair + (second * PANEL + column * LANES) * float_bytes(format));
    vu both = (vu)load(pair + column * sizeof(vu));
    return (vf)(second ? both & 0xffff0000 : both << 16);
}

INLINE void float_tile(Format format, int count, Product product, Sums *sums) {
    size_t size = float_bytes(format);
    const float *x = product.x;
    vf totals[TILE][COLUMNS];
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < COLUMNS; c++) totals[t][c] = load(sums[t] + c * LANES);
    for (unsigned at = 0; at < (unsigned)product.inputs; at += SLICE) {
        const char *pair = find_slice(&product.panel, at);
        UNROLLED (size_t line = 0; line < slice_bytes(format); line += LINE)
            prefetch(pair, product.ahead - at / GROUP * product.lag + line);
        _Pragma("GCC unroll 1") for (const float *end = x + SLICE; x < end; x += 2, pair += 2 * PANEL * size) {
            UNROLLED (int second = 0; second < 2; second++) {
                vf weights[COLUMNS];
                FORGET(pair); /* loading a bf16 pair twice frees two registers */
                UNROLLED (int c = 0; c < COLUMNS; c++) weights[c] = load_column(format, pair, second, c);
                UNROLLED (int t = 0; t < count; t++) {
                    vf input = splat(x[t * product.stride + second]);
                    UNROLLED (int c = 0; c < COLUMNS; c++) totals[t][c] = fused(weights[c], input, totals[t][c]);
                }
            }
        }
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < COLUMNS; c++) store(sums[t] + c * LANES, totals[t][c]);
}

INLINE vu load_quad(Format format, const char *slice, const int8_t *table, int second, int column) {
    if (format == INT8) return (vu)load(slice + second * LINE + column * sizeof(vu));
    vu codes = (vu)load(slice + column * sizeof(vu)) >> (second * 4) & 0x0f0f0f0f;
    return format == INT4_CODED ? look_up(table, codes) : codes;
}

/* The float sums stay in memory, which leaves the registers to the integer ones. */
INLINE void quantized_tile(Format format, int count, Product product, Sums *sums) {
    const Group *x = product.x;
    const char *slices = product.panel.slices;
    const int8_t *extra = product.panel.extra;
    const int8_t *factors = product.panel.factors, *end = factors + product.inputs / GROUP * PANEL;
    for (; factors < end; factors += PANEL, slices += slice_bytes(format), x += count, product.ahead -= product.lag) {
        vu dots[TILE][COLUMNS];
        UNROLLED (int t = 0; t < count; t++)
            UNROLLED (int c = 0; c < COLUMNS; c++) dots[t][c] = splat_bits(x[t].offset);
        UNROLLED (int quad = 0; quad < GROUP / 4; quad++) {
            const char *slice = slices + quad / 2 * product.panel.plane;
            if (format == INT8 || quad % 2 == 0) prefetch(slice, product.ahead + quad % 2 * LINE);
            vu weights[COLUMNS];
            UNROLLED (int c = 0; c < COLUMNS; c++) weights[c] = load_quad(format, slice, extra, quad % 2, c);
            UNROLLED (int t = 0; t < count; t++) {
                uint32_t values;
                memcpy(&values, x[t].values + 4 * quad, sizeof values);
                UNROLLED (int c = 0; c < COLUMNS; c++) dots[t][c] = dot_add(dots[t][c], weights[c], values);
            }
        }
        prefetch(factors, 4 * LINE);
        FORGET(sums);
        UNROLLED (int c = 0; c < COLUMNS; c++) {
            vf factor = dot_factors(factors + c * LANES);
            vf shift = format == INT4_SHIFTED ? load_i8(extra + c * LANES) * (float)SHIFT_UNIT : splat(0);
            UNROLLED (int t = 0; t < count; t++) {
                float *to = sums[t] + c * LANES;
                vf sum = fused(dot_total(dots[t][c], factor), splat(x[t].scale), load(to));
                store(to, format == INT4_SHIFTED ? fused(shift, splat(x[t].total), sum) : sum);
            }
        }
        if (format == INT4_SHIFTED) prefetch(extra += PANEL, 4 * LINE);
    }
}

INLINE void tile_of(Format format, int count, const Product *product, Sums *sums) {
    if (count > TILE) __builtin_unreachable();
    is_quantized(format) ? quantized_tile(format, count, *product, sums) : float_tile(format, count, *product, sums);
}

/* Each format and tile size gets a loop of its own, with its sums in registers. */
#define FOR_SIZE(format, size) case size: tile_of(format, size, product, sums); break;
#define FOR_FORMAT(format)                                                                  \
    case format:                                                                            \
        switch (count) {                                                                    \
            FOR_SIZE(format, 1) FOR_SIZE(format, 2) FOR_SIZE(format, 3) FOR_SIZE(format, 4) \
            FOR_SIZE(format, 5) FOR_SIZE(format, 6) FOR_SIZE(format, 7) FOR_SIZE(format, 8) \
        }                                                                                   \
        break;

/* sums[t] += panel x[t], for `count` <= TILE tokens. The channels' scales are left to the caller. */
__attribute__((noinline)) static void multiply_tile(Format format, int count, const Product *product, Sums *sums) {
    switch (format) {
        FOR_FORMAT(F32) FOR_FORMAT(F16) FOR_FORMAT(BF16)
        FOR_FORMAT(INT8) FOR_FORMAT(INT4) FOR_FORMAT(INT4_SHIFTED) FOR_FORMAT(INT4_CODED)
    }
}

/* Tokens are dealt evenly to as few tiles as hold them. */
INLINE int tile_start(int tile, int count) { return tile * count / divide_up(count, TILE); }
