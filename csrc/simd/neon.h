#pragma once

#include <arm_neon.h>

#include "scalars.h"

namespace outrider::neon {

constexpr int kLanes = 4;
// Of 32 registers, each row of a tile takes four, and so do the weights.
constexpr int kFloatRows = 5;
constexpr int kIntegerRows = 4;
constexpr int kPanels = 1;

using Vector = float __attribute__((vector_size(16)));
using IntVector = int32_t __attribute__((vector_size(16)));
using WordVector = int16_t __attribute__((vector_size(8)));

inline Vector fma(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }

inline Vector widen(const Float16* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p->bits)));
}

inline Vector widen(const BFloat16* p) { return Vector(vshll_n_u16(vld1_u16(&p->bits), 16)); }

inline Vector widen(const int8_t* p) {
  int8x8_t bytes = {};
  std::memcpy(&bytes, p, kLanes);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}

inline WordVector widen_bytes(const uint8_t* p) {
  uint8x8_t bytes = {};
  std::memcpy(&bytes, p, kLanes);
  return WordVector(vget_low_u16(vmovl_u8(bytes)));
}

inline void store_bytes(int8_t* p, IntVector x) {
  const int16x4_t words = vmovn_s32(x);
  const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  std::memcpy(p, &bytes, kLanes);
}

inline IntVector look_up(const uint8_t* table, IntVector indices) {
  return IntVector(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}

constexpr int kWordTableBits = 0;  // it has no `look_up_words`

constexpr bool kSignedCodes = true;  // sdot multiplies signed by signed

inline IntVector dot_bytes(IntVector sums, IntVector codes, IntVector inputs) {
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(inputs));
}

inline IntVector dot_nibbles(IntVector sums, IntVector codes, IntVector inputs) {
  return dot_bytes(sums, codes, inputs);
}

constexpr bool kNarrowSums = false;

inline IntVector finish_nibbles(IntVector sums) { return sums; }

inline IntVector finish_nibbles(IntVector sums, IntVector factors) { return sums * factors; }

}  // namespace outrider::neon
