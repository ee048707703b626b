/* The inner loops: SPAN panels of weights times a tile of tokens.

   A loaded vector of weights serves every token of the tile, and no sum crosses lanes. Each output is accumulated
   in the same order whatever the tile's size, which is why logits do not depend on a window's width. */
#pragma once

#include "vector.h"

/* How many bytes ahead to prefetch in each plane of a matrix, and in a row's cache. prefetch.py measures them. */
static struct {
    size_t weights, past;
} ahead = {512, 2048};

#ifdef __tune_znver1__
enum { PREFETCH_LOCALITY = 0 }; /* the first Zen gains from weights passing by its small L2 */
#else
enum { PREFETCH_LOCALITY = 3 };
#endif

enum { LINE = 64, QUADS = GROUP / 4, WIDE = SPAN * COLUMNS /* vectors across a tile */ };

typedef struct {
    Panel panels[SPAN];
    int inputs;    /* a multiple of SLICE, and of GROUP if it is quantized */
    const void *x; /* floats, [tokens][stride], or groups, [groups][tokens] */
    float *sums;   /* [tokens][sums_stride], with the panels side by side */
    size_t stride, sums_stride;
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

INLINE void float_tile(Format format, int count, Product product) {
    size_t pair_bytes = 2 * PANEL * float_bytes(format);
    ptrdiff_t apart = product.panels[SPAN - 1].slices - product.panels[0].slices;
    const float *x = product.x;
    vf totals[TILE][WIDE];
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < WIDE; c++) totals[t][c] = load(product.sums + t * product.sums_stride + c * LANES);
    for (unsigned at = 0; at < (unsigned)product.inputs; at += SLICE) {
        const char *pair = find_slice(product.panels, at);
        size_t distance = product.ahead - at / GROUP * product.lag;
        _Pragma("GCC unroll 1") for (const float *end = x + SLICE; x < end; x += 2, pair += pair_bytes) {
            UNROLLED (size_t line = 0; line < pair_bytes; line += LINE)
                UNROLLED (int p = 0; p < SPAN; p++) prefetch(pair + p * apart, distance + line);
            UNROLLED (int second = 0; second < 2; second++) {
                vf weights[WIDE];
                FORGET(pair); /* loading a bf16 pair twice frees two registers */
                UNROLLED (int c = 0; c < WIDE; c++) {
                    weights[c] = load_column(format, pair + c / COLUMNS * apart, second, c % COLUMNS);
                    IN_ORDER(weights[c]);
                }
                const float *inputs = x + second;
                FORGET(inputs); /* or each token's address takes two registers */
                UNROLLED (int t = 0; t < count; t++) {
                    vf input = splat(inputs[t * product.stride]);
                    UNROLLED (int c = 0; c < WIDE; c++) {
                        totals[t][c] = fused(weights[c], input, totals[t][c]);
                        IN_ORDER(totals[t][c]);
                    }
                }
            }
        }
    }
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < WIDE; c++) store(product.sums + t * product.sums_stride + c * LANES, totals[t][c]);
}

/* A group of a quantized product's weights. With HOLDS_GROUP it is unpacked into registers, once for all tiles.
   Without, four-bit levels that several tiles need are unpacked into memory. */
typedef struct {
    Panel panels[SPAN]; /* from this group on */
    vu levels[QUADS][WIDE];
    vf factors[WIDE], shifts[WIDE];
    const vu *unpacked; /* [QUADS][WIDE] */
} Weights;

INLINE const char *find_quad(Format format, const Weights *weights, int p, int quad) {
    return weights->panels[p].slices + quad / 2 * weights->panels->plane + (format == INT8) * (quad % 2) * LINE;
}

INLINE vu load_levels(Format format, const Weights *weights, int quad, int c) {
    vu bytes = (vu)load(find_quad(format, weights, c / COLUMNS, quad) + c % COLUMNS * sizeof(vu));
    if (format == INT8) return bytes;
    vu codes = bytes >> (quad % 2 * 4) & 0x0f0f0f0f;
    return format == INT4_CODED ? look_up(weights->panels[c / COLUMNS].extra, codes) : codes;
}

INLINE void load_factors(Format format, Weights *weights, int c) {
    const Panel *panel = &weights->panels[c / COLUMNS];
    weights->factors[c] = dot_factors(panel->factors + c % COLUMNS * LANES);
    if (format == INT4_SHIFTED) weights->shifts[c] = load_i8(panel->extra + c % COLUMNS * LANES);
}

/* The float sums stay in memory, which leaves the registers to the integer ones. A `distance` is to prefetch. */
INLINE void quantized_tile(Format format, int unpacks, int count, Weights *weights, const Group *x, float *sums,
                           const size_t *distance) {
    const vu *unpacked = weights->unpacked;
    if (unpacks) FORGET(unpacked);
    vu dots[QUANTIZED_TILE][WIDE];
    UNROLLED (int t = 0; t < count; t++)
        UNROLLED (int c = 0; c < WIDE; c++) dots[t][c] = splat_bits(x[t].offset);
    UNROLLED (int quad = 0; quad < QUADS; quad++) {
        UNROLLED (int p = 0; p < SPAN; p++)
            if (distance && (format == INT8 || quad % 2 == 0)) prefetch(find_quad(format, weights, p, quad), *distance);
        UNROLLED (int c = 0; c < !HOLDS_GROUP * WIDE; c++)
            weights->levels[quad][c] = unpacks ? unpacked[quad * WIDE + c] : load_levels(format, weights, quad, c);
        UNROLLED (int t = 0; t < count; t++) {
            uint32_t values;
            memcpy(&values, x[t].values + 4 * quad, sizeof values);
            UNROLLED (int c = 0; c < WIDE; c++) dots[t][c] = dot_add(dots[t][c], weights->levels[quad][c], values);
        }
    }
    FORGET(sums);
    UNROLLED (int c = 0; c < !HOLDS_GROUP * WIDE; c++) load_factors(format, weights, c);
    UNROLLED (int t = 0; t < count; t++) {
        vf scale = splat(x[t].scale);
        UNROLLED (int c = 0; c < WIDE; c++) {
            float *to = sums + (t * WIDE + c) * LANES;
            vf sum = fused(dot_total(dots[t][c], weights->factors[c]), scale, load(to));
            store(to, format == INT4_SHIFTED ? fused(weights->shifts[c], splat(x[t].total), sum) : sum);
        }
    }
}

/* One pass over the weights: each group meets `tiles` whole tiles of tokens, and then the `rest`. */
INLINE void quantized_tiles(Format format, int unpacks, int tiles, int rest, Product product) {
    vu unpacked[QUADS * WIDE];
    Weights weights;
    weights.unpacked = unpacked;
    UNROLLED (int p = 0; p < SPAN; p++) weights.panels[p] = product.panels[p];
    const Group *x = product.x, *end = x + product.inputs / GROUP * (tiles * QUANTIZED_TILE + rest);
    for (; x < end; x += rest) {
        UNROLLED (int c = 0; c < HOLDS_GROUP * WIDE; c++) {
            UNROLLED (int quad = 0; quad < QUADS; quad++)
                weights.levels[quad][c] = load_levels(format, &weights, quad, c);
            load_factors(format, &weights, c);
        }
        UNROLLED (int quad = 0; quad < unpacks * QUADS; quad++)
            UNROLLED (int c = 0; c < WIDE; c++) unpacked[quad * WIDE + c] = load_levels(format, &weights, quad, c);
        float *sums = product.sums;
        for (int tile = 0; tile < tiles; tile++, x += QUANTIZED_TILE, sums += QUANTIZED_TILE * WIDE * LANES)
            quantized_tile(format, unpacks, QUANTIZED_TILE, &weights, x, sums, NULL);
        quantized_tile(format, unpacks, rest, &weights, x, sums, &product.ahead);
        UNROLLED (int p = 0; p < SPAN; p++) {
            weights.panels[p].slices += slice_bytes(format);
            prefetch(weights.panels[p].factors += PANEL, 4 * LINE);
            if (format == INT4_SHIFTED) prefetch(weights.panels[p].extra += PANEL, 4 * LINE);
        }
    }
}

INLINE void tiles_of(Format format, int tiles, int rest, const Product *product) {
    if (rest > (is_quantized(format) ? QUANTIZED_TILE : TILE)) __builtin_unreachable();
    if (!is_quantized(format)) float_tile(format, rest, *product);
    else if (HOLDS_GROUP || format == INT8) quantized_tiles(format, 0, tiles, rest, *product);
    else if (tiles) quantized_tiles(format, 1, tiles, rest, *product);
    else quantized_tiles(format, 0, 0, rest, *product);
}

/* Each format and tile size gets a loop of its own, with its sums in registers. */
#define FOR_SIZE(format, size) case size: tiles_of(format, tiles, size, product); break;
#define FOR_FORMAT(format)                                                                  \
    case format:                                                                            \
        switch (rest) {                                                                     \
            FOR_SIZE(format, 1) FOR_SIZE(format, 2) FOR_SIZE(format, 3) FOR_SIZE(format, 4) \
            FOR_SIZE(format, 5) FOR_SIZE(format, 6) FOR_SIZE(format, 7) FOR_SIZE(format, 8) \
        }                                                                                   \
        break;

/* sums[t] += panels x[t], for `count` tokens: at most TILE of floats. The channels' scales are left to the caller. */
__attribute__((noinline)) static void multiply_tile(Format format, int count, const Product *product) {
    int tiles = is_quantized(format) ? (count - 1) / QUANTIZED_TILE : 0, rest = count - tiles * QUANTIZED_TILE;
    switch (format) {
        FOR_FORMAT(F32) FOR_FORMAT(F16) FOR_FORMAT(BF16)
        FOR_FORMAT(INT8) FOR_FORMAT(INT4) FOR_FORMAT(INT4_SHIFTED) FOR_FORMAT(INT4_CODED)
    }
}

/* Tokens are dealt evenly to as few tiles as hold them. */
INLINE int tile_start(int tile, int count) { return tile * count / divide_up(count, TILE); }
