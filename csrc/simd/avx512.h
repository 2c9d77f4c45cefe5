#pragma once

#include <immintrin.h>

#include "scalars.h"

namespace outrider::avx512 {

constexpr int kLanes = 16;
constexpr int kFloatRows = 8;
constexpr int kIntegerRows = 8;
// With one panel, every multiply would wait for a broadcast of its own.
constexpr int kPanels = 2;

using Vector = float __attribute__((vector_size(64)));
using IntVector = int32_t __attribute__((vector_size(64)));
using WordVector = int16_t __attribute__((vector_size(32)));

inline Vector fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

inline Vector widen(const Float16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((__m256i*)p)); }

inline Vector widen(const BFloat16* p) {
  return Vector(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((__m256i*)p)), 16));
}

inline Vector widen(const int8_t* p) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((__m128i*)p)));
}

inline WordVector widen_bytes(const uint8_t* p) {
  return WordVector(_mm256_cvtepu8_epi16(_mm_loadu_si128((__m128i*)p)));
}

inline void store_bytes(int8_t* p, IntVector x) {
  _mm_storeu_si128((__m128i*)p, _mm512_cvtepi32_epi8(__m512i(x)));
}

inline IntVector look_up(const uint8_t* table, IntVector indices) {
  const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((__m128i*)table));
  return IntVector(_mm512_shuffle_epi8(entries, __m512i(indices)));
}

constexpr bool kSignedCodes = false;

inline IntVector dot_bytes(IntVector sums, IntVector codes, IntVector inputs) {
  return IntVector(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}

inline IntVector dot_nibbles(IntVector sums, IntVector codes, IntVector inputs) {
  return dot_bytes(sums, codes, inputs);
}

constexpr bool kNarrowSums = false;

inline IntVector finish_nibbles(IntVector sums) { return sums; }

inline IntVector finish_nibbles(IntVector sums, IntVector factors) { return sums * factors; }

}  // namespace outrider::avx512
