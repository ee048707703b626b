/* Any little-endian processor: the compiler lowers its generic vectors to whatever there is. */
enum { LANES = 4, SPAN = 1, TILE = 2, QUANTIZED_TILE = 2, HOLDS_GROUP = 0 };
#include "../lanes.h"

typedef uint16_t narrow __attribute__((vector_size(2 * LANES)));
typedef uint16_t halves __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_halves __attribute__((vector_size(4 * LANES)));

INLINE vf fused(vf a, vf b, vf c) { return a * b + c; }
INLINE vf at_least(vf x, vf bound) { return choose(x > bound, x, bound); }
INLINE vf at_most(vf x, vf bound) { return choose(x < bound, x, bound); }
INLINE vf load_i8(const int8_t *from) { return to_float((vi){from[0], from[1], from[2], from[3]}); }

INLINE vu look_up(const void *table, vu codes) {
    uint8_t *bytes = (uint8_t *)&codes;
    for (size_t i = 0; i < sizeof codes; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return codes;
}

INLINE void store_i8(int8_t *to, vi x) {
    for (int i = 0; i < LANES; i++) to[i] = (int8_t)x[i];
}

INLINE vu load_narrow(const void *from) {
    narrow bits;
    memcpy(&bits, from, sizeof bits);
    return __builtin_convertvector(bits, vu);
}

INLINE vf load_bf16(const void *from) { return (vf)(load_narrow(from) << 16); }

INLINE vf load_f16(const void *from) {
    vu bits = load_narrow(from), size = bits & 0x7fff;
    vf normal = (vf)((size << 13) + (112u << 23)), tiny = to_float((vi)size) * 0x1p-24f;
    vu special = (vu)(size >= 0x7c00) & 0x7f800000;
    return (vf)((vu)choose(size < 0x400, tiny, normal) | special | (bits & 0x8000) << 16);
}

/* Rounds to nearest even. Callers keep x within f16's range. */
INLINE void store_f16(void *to, vf x) {
    vu size = (vu)absolute(x);
    vu normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    vu tiny = (vu)(absolute(x) + 0.5f) & 0x7ff; /* beside 0.5, a float's last place is f16's least step */
    vu bits = (vu)choose(absolute(x) < 0x1p-14f, (vf)tiny, (vf)normal) | ((vu)x >> 16 & 0x8000);
    narrow result = __builtin_convertvector(bits, narrow);
    memcpy(to, &result, sizeof result);
}

INLINE int32_t dot_offset(int even, int odd, int zero) { return join_halves(-zero * even, -zero * odd); }
INLINE vf dot_factors(const int8_t *bytes) { return load_i8(bytes); }
INLINE vf dot_total(vu sums, vf factors) { return to_float(((vi)(sums << 16) >> 16) + ((vi)sums >> 16)) * factors; }

INLINE vu dot_add(vu sums, vu weights, uint32_t quad) {
    halves w = (halves)weights, a = (halves)splat_bits(quad);
    halves first = (halves)((signed_halves)(a << 8) >> 8), second = (halves)((signed_halves)a >> 8);
    return (vu)((halves)sums + (w & 0xff) * first + (w >> 8) * second);
}
