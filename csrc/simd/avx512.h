#pragma once

#include <immintrin.h>

#include "scalars.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kLanes = 16;
constexpr int kFloatRows = 8;
constexpr int kIntegerRows = 8;
// With one panel, every multiply would wait for a broadcast of its own.
constexpr int kPanels = 2;

using Vector = float __attribute__((vector_size(64)));
using IntVector = int32_t __attribute__((vector_size(64)));
using WordVector = int16_t __attribute__((vector_size(32)));
using WordPairs = int16_t __attribute__((vector_size(64)));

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

// Up to this many bits of an index, permuting a whole table beats loading its entries one by one.
constexpr int kWordTableBits = 9;

template <int Bits, class Indices>
inline Indices look_up_words(const uint16_t* table, Indices indices) {
  const auto words = __m512i(indices);
  if constexpr (Bits == 6) {
    return Indices(_mm512_permutex2var_epi16(_mm512_loadu_si512(table), words,
                                             _mm512_loadu_si512(table + 32)));
  } else {
    constexpr int kHalf = 1 << (Bits - 1);
    return Indices(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(words, _mm512_set1_epi16(kHalf)),
                                           look_up_words<Bits - 1>(table, words),
                                           look_up_words<Bits - 1>(table + kHalf, words)));
  }
}

constexpr bool kSignedCodes = false;

#ifdef __AVX512VNNI__
constexpr bool kNarrowSums = false;

inline IntVector dot_bytes(IntVector sums, IntVector codes, IntVector inputs) {
  return IntVector(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
}
#else
constexpr bool kNarrowSums = true;

inline WordPairs pair_sums(IntVector codes, IntVector inputs) {
  return WordPairs(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
}

inline IntVector add_pairs(IntVector pairs, IntVector factors) {
  return IntVector(_mm512_madd_epi16(__m512i(pairs), __m512i(factors)));
}
#endif

}  // namespace outrider::OUTRIDER_ISA

#include "x86_dots.h"
