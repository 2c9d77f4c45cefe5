// Sixteen floats, in as many registers as that takes. Kernels are written for this one width, so
// their sums run in the same order on every instruction set.
#pragma once

#include "../ops.h"
#include OUTRIDER_ISA_HEADER

#define OUTRIDER_INLINE inline __attribute__((always_inline))
#define OUTRIDER_UNROLL _Pragma("GCC unroll 16")

namespace outrider::OUTRIDER_ISA {

constexpr int kParts = kTile / kLanes;

using BitVector =
    uint32_t __attribute__((vector_size(sizeof(IntVector))));  // shifts bring in zeros

template <class T>
OUTRIDER_INLINE T read(const void* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

struct Floats {
  Vector parts[kParts];

  Floats() = default;
  OUTRIDER_INLINE Floats(float x) {
    OUTRIDER_UNROLL
    for (Vector& part : parts) part = x - Vector{};  // unlike adding zero, this compiles to nothing
  }
};

template <class Function, class... Arguments>
OUTRIDER_INLINE Floats map(Function function, const Arguments&... arguments) {
  Floats result;
  OUTRIDER_UNROLL
  for (int part = 0; part < kParts; ++part) result.parts[part] = function(arguments.parts[part]...);
  return result;
}

// clang-format off
OUTRIDER_INLINE Floats operator+(Floats a, Floats b) { return map(std::plus{}, a, b); }
OUTRIDER_INLINE Floats operator-(Floats a, Floats b) { return map(std::minus{}, a, b); }
OUTRIDER_INLINE Floats operator*(Floats a, Floats b) { return map(std::multiplies{}, a, b); }
OUTRIDER_INLINE Floats operator/(Floats a, Floats b) { return map(std::divides{}, a, b); }
// clang-format on

OUTRIDER_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return map([](Vector x, Vector y, Vector z) { return fma(x, y, z); }, a, b, c);
}

OUTRIDER_INLINE Floats max(Floats a, Floats b) {
  return map([](Vector x, Vector y) { return x > y ? x : y; }, a, b);
}

OUTRIDER_INLINE Floats min(Floats a, Floats b) {
  return map([](Vector x, Vector y) { return x < y ? x : y; }, a, b);
}

OUTRIDER_INLINE Floats abs(Floats a) {
  return map([](Vector x) { return Vector(IntVector(x) & 0x7fffffff); }, a);
}

// `value` in the lanes where a >= b, and `otherwise` in the others.
OUTRIDER_INLINE Floats where_at_least(Floats a, Floats b, Floats value, Floats otherwise = 0) {
  return map([](Vector x, Vector y, Vector v, Vector w) { return x >= y ? v : w; }, a, b, value,
             otherwise);
}

// Floats this large have no fraction, so adding it rounds and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

OUTRIDER_INLINE Floats round(Floats x) { return x + kRounder - kRounder; }

OUTRIDER_INLINE Vector widen(const float* p) { return read<Vector>(p); }

template <class Element>
OUTRIDER_INLINE Floats load(const Element* p) {
  Floats result;
  OUTRIDER_UNROLL
  for (int part = 0; part < kParts; ++part) result.parts[part] = widen(p + part * kLanes);
  return result;
}

// Sixteen E4M3 floats, each 2^8 times too small: its fields are only moved to a float16's places.
OUTRIDER_INLINE Floats load_fp8(const uint8_t* p) {
  Floats result;
  OUTRIDER_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const WordVector halves = widen_bytes(p + part * kLanes) << 8 >> 1 & int16_t(0xbf80);
    result.parts[part] = widen(reinterpret_cast<const Float16*>(&halves));
  }
  return result;
}

// Sixteen floats of which only the exponents are stored.
OUTRIDER_INLINE Floats load_powers_of_two(const uint8_t* p) {
  Floats result;
  OUTRIDER_UNROLL
  for (int part = 0; part < kParts; ++part) {
    const WordVector tops = widen_bytes(p + part * kLanes) << 7;
    result.parts[part] = widen(reinterpret_cast<const BFloat16*>(&tops));
  }
  return result;
}

OUTRIDER_INLINE void store(float* p, Floats x) {
  OUTRIDER_UNROLL
  for (int part = 0; part < kParts; ++part) {
    std::memcpy(p + part * kLanes, &x.parts[part], sizeof(Vector));
  }
}

// Stores whole numbers that fit in a byte.
OUTRIDER_INLINE void store(int8_t* p, Floats x) {
  OUTRIDER_UNROLL
  for (int part = 0; part < kParts; ++part) {
    store_bytes(p + part * kLanes, __builtin_convertvector(x.parts[part], IntVector));
  }
}

// For the end of a row: only `available` floats may be touched, if that is fewer than 16.
OUTRIDER_INLINE Floats load(const float* p, int available, float filler = 0) {
  if (available >= kTile) return load(p);
  float lanes[kTile];
  for (int lane = 0; lane < kTile; ++lane) lanes[lane] = lane < available ? p[lane] : filler;
  return load(lanes);
}

OUTRIDER_INLINE void store(float* p, Floats x, int available) {
  if (available >= kTile) return store(p, x);
  float lanes[kTile];
  store(lanes, x);
  for (int lane = 0; lane < available; ++lane) p[lane] = lanes[lane];
}

// Folds the upper half of the lanes onto the lower until one is left.
template <class Combine>
OUTRIDER_INLINE float reduce(Floats x, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  struct Quads {
    Quad a, b, c, d;
  };
  const auto [a, b, c, d] = std::bit_cast<Quads>(x);
  const Quad last = combine(combine(a, c), combine(b, d));
  return combine(combine(last[0], last[2]), combine(last[1], last[3]));
}

OUTRIDER_INLINE float sum(Floats x) { return reduce(x, std::plus{}); }

OUTRIDER_INLINE float largest(Floats x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

OUTRIDER_INLINE float first(Floats x) { return x.parts[0][0]; }

OUTRIDER_INLINE float at(const Floats& x, int lane) {
  return x.parts[lane / kLanes][lane % kLanes];
}

// The coefficients go from the highest power down.
template <class... Floating>
OUTRIDER_INLINE Floats polynomial(Floats x, Floats total, Floating... coefficients) {
  return ((total = fma(total, x, coefficients)), ...);
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, where the Taylor series to r^7 is good to 1e-8. Exactly
// 1 at 0, and exactly 0 below -87, short of where floats turn subnormal.
OUTRIDER_INLINE Floats exp(Floats x) {
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f, kLog2E = 0x1.715476p0f;
  const Floats bounded = min(max(x, -87.0f), 87.0f);
  const Floats shifted = fma(bounded, kLog2E, kRounder), n = shifted - kRounder;
  const Floats r = fma(n, -kLn2Low, fma(n, -kLn2High, bounded));
  const Floats series =
      polynomial(r, 1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
  const auto scale = [](Vector y, Vector by) {
    return Vector(IntVector(y) + (IntVector(by) << 23));
  };
  return where_at_least(x, -87.0f, map(scale, series, shifted));
}

}  // namespace outrider::OUTRIDER_ISA
