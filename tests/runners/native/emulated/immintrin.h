/* Stands in for the compiler's header, so that the AVX-512 and VNNI kernels run on any x86 processor through SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

/* What SIMDe 0.7 lacks or misnames. Conversions to 512 bits are those to 256, twice. */
#define LOWER(x) _mm256_castsi256_si128(x)
#define UPPER(x) _mm256_extracti128_si256(x, 1)
#define JOIN(lower, upper) simde_mm512_inserti64x4(simde_mm512_castsi256_si512(lower), upper, 1)
#define HALF_TO_F16(x, half, mode) _mm256_cvtps_ph((__m256)simde_mm512_extracti64x4_epi64((__m512i)(x), half), mode)

#undef _mm256_dpbusd_avx_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_madd_epi16

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi8_epi32(x) JOIN(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(x, x)))
#define _mm512_cvtepu16_epi32(x) JOIN(_mm256_cvtepu16_epi32(LOWER(x)), _mm256_cvtepu16_epi32(UPPER(x)))
#define _mm512_cvtph_ps(x) (__m512) JOIN((__m256i)_mm256_cvtph_ps(LOWER(x)), (__m256i)_mm256_cvtph_ps(UPPER(x)))
#define _mm512_cvtps_ph(x, mode) _mm256_set_m128i(HALF_TO_F16(x, 1, mode), HALF_TO_F16(x, 0, mode))
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* SIMDe rounds the product before it adds, and the VNNI kernels count on its being exact, as it is in a double. */
typedef double doubles8 __attribute__((vector_size(64)));
typedef double doubles16 __attribute__((vector_size(128)));
#define WIDEN(x, lanes) __builtin_convertvector(x, doubles##lanes)
#define FUSED(a, b, c, n) __builtin_convertvector(WIDEN(a, n) * WIDEN(b, n) + WIDEN(c, n), __typeof__(a))

#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps(a, b, c) FUSED(a, b, c, 8)
#define _mm512_fmadd_ps(a, b, c) FUSED(a, b, c, 16)
