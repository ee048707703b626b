/* AVX-512 F and BW, with or without VNNI. */
#include <immintrin.h>

enum { LANES = 16, SPAN = 2, TILE = 8, QUANTIZED_TILE = 4, HOLDS_GROUP = 1 };
#include "../lanes.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf bound) { return _mm512_max_ps(x, bound); }
INLINE vf at_most(vf x, vf bound) { return _mm512_min_ps(x, bound); }
INLINE void store_i8(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((__m512i)x)); }
INLINE vf load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_f16(void *to, vf x) { _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vf load_bf16(const void *from) { return (vf)((vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16); }
INLINE vf load_i8(const void *from) { return to_float((vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from))); }

INLINE vu look_up(const void *table, vu codes) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)codes);
}

#ifdef WITH_VNNI
INLINE int32_t dot_offset(int even, int odd, int zero) { return ROUNDER_BITS - zero * (even + odd); }
INLINE vf dot_factors(const void *bytes) { return load_i8(bytes); }
INLINE vf dot_total(vu sums, vf factors) { return fused((vf)sums, factors, factors * -ROUNDER); }

INLINE vu dot_add(vu sums, vu weights, uint32_t quad) {
    return (vu)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)splat_bits(quad));
}
#else
INLINE int32_t dot_offset(int even, int odd, int zero) { return join_halves(-zero * even, -zero * odd); }
INLINE vf dot_total(vu sums, vf factors) { return to_float((vi)_mm512_madd_epi16((__m512i)sums, (__m512i)factors)); }

INLINE vf dot_factors(const void *bytes) {
    vu factors = (vu)_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes));
    return (vf)(factors << 16 | (factors & 0xffff));
}

INLINE vu dot_add(vu sums, vu weights, uint32_t quad) {
    __m512i pairs = _mm512_maddubs_epi16((__m512i)weights, (__m512i)splat_bits(quad));
    sums = (vu)_mm512_add_epi16((__m512i)sums, pairs);
    IN_ORDER(sums);
    return sums;
}
#endif
