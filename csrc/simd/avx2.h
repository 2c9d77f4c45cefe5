#pragma once

#include <immintrin.h>

#include "scalars.h"

namespace outrider::OUTRIDER_ISA {

constexpr int kLanes = 8;
// Of 16 registers, each row of a tile takes two. The weights take two more, and a broadcast one;
// the integer kernels also need constants and temporaries.
constexpr int kFloatRows = 6;
constexpr int kIntegerRows = 4;
constexpr int kPanels = 1;

using Vector = float __attribute__((vector_size(32)));
using IntVector = int32_t __attribute__((vector_size(32)));
using WordVector = int16_t __attribute__((vector_size(16)));
using WordPairs = int16_t __attribute__((vector_size(32)));

inline Vector fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

inline Vector widen(const Float16* p) { return _mm256_cvtph_ps(_mm_loadu_si128((__m128i*)p)); }

inline Vector widen(const BFloat16* p) {
  return Vector(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((__m128i*)p)), 16));
}

inline Vector widen(const int8_t* p) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((__m128i*)p)));
}

inline WordVector widen_bytes(const uint8_t* p) {
  return WordVector(_mm_cvtepu8_epi16(_mm_loadl_epi64((__m128i*)p)));
}

inline void store_bytes(int8_t* p, IntVector x) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(words, words));
}

inline IntVector look_up(const uint8_t* table, IntVector indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i*)table));
  return IntVector(_mm256_shuffle_epi8(entries, __m256i(indices)));
}

constexpr int kWordTableBits = 0;  // it has no `look_up_words`

constexpr bool kSignedCodes = false;

#ifdef __AVXVNNI__
constexpr bool kNarrowSums = false;

inline IntVector dot_bytes(IntVector sums, IntVector codes, IntVector inputs) {
  return IntVector(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(inputs)));
}
#else
constexpr bool kNarrowSums = true;

inline WordPairs pair_sums(IntVector codes, IntVector inputs) {
  return WordPairs(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
}

inline IntVector add_pairs(IntVector pairs, IntVector factors) {
  return IntVector(_mm256_madd_epi16(__m256i(pairs), __m256i(factors)));
}
#endif

}  // namespace outrider::OUTRIDER_ISA

#include "x86_dots.h"
