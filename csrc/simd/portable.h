// The fallback for any processor, and the definition of what an instruction set provides.
#pragma once

#include <array>

#include "scalars.h"

namespace outrider::portable {

constexpr int kLanes = 4;
// The most activation rows that a tile multiplies at once, and by how many panels of 16 outputs.
constexpr int kFloatRows = 2;
constexpr int kIntegerRows = 2;
constexpr int kPanels = 1;

using Vector = float __attribute__((vector_size(16)));
using IntVector = int32_t __attribute__((vector_size(16)));
using WordVector = int16_t __attribute__((vector_size(8)));

// Rounds twice, as a fused one in software is far too slow. It is the only reason why these
// kernels' bits differ from the others'.
inline Vector fma(Vector a, Vector b, Vector c) { return a * b + c; }

template <class Narrow>
Vector widen(const Narrow* p) {
  return Vector{float(p[0]), float(p[1]), float(p[2]), float(p[3])};
}

inline WordVector widen_bytes(const uint8_t* p) { return WordVector{p[0], p[1], p[2], p[3]}; }

inline void store_bytes(int8_t* p, IntVector x) {
  for (int lane = 0; lane < kLanes; ++lane) p[lane] = int8_t(x[lane]);
}

// Replaces each byte by its entry in a table of 16.
inline IntVector look_up(const uint8_t* table, IntVector indices) {
  auto bytes = std::bit_cast<std::array<uint8_t, sizeof indices>>(indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return std::bit_cast<IntVector>(bytes);
}

// Whether `dot_bytes` reads its codes as signed.
constexpr int kWordTableBits = 0;  // it has no `look_up_words`

constexpr bool kSignedCodes = false;

// Adds to each lane the dot product of its four codes with its four signed inputs.
inline IntVector dot_bytes(IntVector sums, IntVector codes, IntVector inputs) {
  using Words = int16_t __attribute__((vector_size(16)));
  const Words w = Words(codes), x = Words(inputs);
  const IntVector pairs = IntVector((w & 255) * (x << 8 >> 8) + (w >> 8 & 255) * (x >> 8));
  return sums + (pairs << 16 >> 16) + (pairs >> 16);
}

// The same for codes under 2^n, up to 2^(8 - n) times. With `kNarrowSums`, the sums may be in any
// form that starts from zero, until `finish_nibbles`.
inline IntVector dot_nibbles(IntVector sums, IntVector codes, IntVector inputs) {
  return dot_bytes(sums, codes, inputs);
}

constexpr bool kNarrowSums = false;

inline IntVector finish_nibbles(IntVector sums) { return sums; }

// The same, times a factor for each lane. With `kNarrowSums`, a lane has it twice, as int16.
inline IntVector finish_nibbles(IntVector sums, IntVector factors) { return sums * factors; }

}  // namespace outrider::portable
