/* AVX2 with FMA and F16C, with or without AVX-VNNI. */
#include <immintrin.h>

enum { LANES = 8, SPAN = 1, TILE = 6, QUANTIZED_TILE = 6, HOLDS_GROUP = 0 };
#include "../lanes.h"

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf at_least(vf x, vf bound) { return _mm256_max_ps(x, bound); }
INLINE vf at_most(vf x, vf bound) { return _mm256_min_ps(x, bound); }
INLINE vf load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_f16(void *to, vf x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE vf load_bf16(const void *from) { return (vf)((vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16); }
INLINE vf load_i8(const void *from) { return to_float((vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from))); }

INLINE vu look_up(const void *table, vu codes) {
    return (vu)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)codes);
}

INLINE void store_i8(void *to, vi x) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
}

#ifdef WITH_VNNI
INLINE int32_t dot_offset(int even, int odd, int zero) { return ROUNDER_BITS - zero * (even + odd); }
INLINE vf dot_factors(const void *bytes) { return load_i8(bytes); }
INLINE vf dot_total(vu sums, vf factors) { return fused((vf)sums, factors, factors * -ROUNDER); }

INLINE vu dot_add(vu sums, vu weights, uint32_t quad) {
    return (vu)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)splat_bits(quad));
}
#else
INLINE int32_t dot_offset(int even, int odd, int zero) { return join_halves(-zero * even, -zero * odd); }
INLINE vf dot_total(vu sums, vf factors) { return to_float((vi)_mm256_madd_epi16((__m256i)sums, (__m256i)factors)); }

INLINE vf dot_factors(const void *bytes) {
    __m256i factors = _mm256_broadcastq_epi64(_mm_loadl_epi64(bytes)), places = (__m256i)(lane_numbers() * 0x01010101);
    return (vf)_mm256_srai_epi16(_mm256_shuffle_epi8(factors, places), 8); /* each in both halves of its lane */
}

INLINE vu dot_add(vu sums, vu weights, uint32_t quad) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)splat_bits(quad));
    sums = (vu)_mm256_add_epi16((__m256i)sums, pairs);
    IN_ORDER(sums);
    return sums;
}
#endif
