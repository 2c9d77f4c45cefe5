// The 16-bit floats, for finite values. Conversions round to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace outrider::OUTRIDER_ISA {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  // Saturates, so that one outlier cannot put an infinity in the cache.
  explicit Float16(float x) {
    const float size = std::min(std::fabs(x), 65504.0f);
    const auto wide = std::bit_cast<uint32_t>(size);
    const uint32_t normal = (wide - ((127 - 15) << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    // Floats next to 0.5 are spaced like subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(size + 0.5f) - std::bit_cast<uint32_t>(0.5f);
    bits = (std::bit_cast<uint32_t>(x) >> 16 & 0x8000) | (size < 0x1p-14f ? subnormal : normal);
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fff;
    const float value = size < 0x400 ? float(size) * 0x1p-24f
                                     : std::bit_cast<float>((size << 13) + ((127 - 15) << 23));
    return bits & 0x8000 ? -value : value;
  }
};

}  // namespace outrider::OUTRIDER_ISA
