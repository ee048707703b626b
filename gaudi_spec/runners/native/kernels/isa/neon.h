/* 64-bit Arm with the dot-product extension. */
#include <arm_neon.h>

enum { LANES = 4, SPAN = 1, TILE = 4, QUANTIZED_TILE = 4, HOLDS_GROUP = 0 };
#include "../lanes.h"

INLINE vf fused(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf at_least(vf x, vf bound) { return choose(x > bound, x, bound); }
INLINE vf at_most(vf x, vf bound) { return choose(x < bound, x, bound); }
INLINE vf load_f16(const void *from) { return (vf)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE void store_f16(void *to, vf x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x))); }
INLINE vf load_bf16(const void *from) { return (vf)vshll_n_u16(vld1_u16(from), 16); }
INLINE vu look_up(const void *table, vu codes) { return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }

INLINE vf load_i8(const void *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return to_float((vi)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}

INLINE void store_i8(void *to, vi x) {
    int16x4_t halves = vmovn_s32((int32x4_t)x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}

/* sdot takes signed weights. Flipping their top bits subtracts 128, which the offset gives back. */
INLINE int32_t dot_offset(int even, int odd, int zero) { return (128 - zero) * (even + odd); }
INLINE vf dot_total(vu sums, vf factors) { return to_float((vi)sums) * factors; }
INLINE vf dot_factors(const void *bytes) { return load_i8(bytes); }

INLINE vu dot_add(vu sums, vu weights, uint32_t quad) {
    return (vu)vdotq_s32((int32x4_t)sums, (int8x16_t)(weights ^ 0x80808080u), (int8x16_t)splat_bits(quad));
}
