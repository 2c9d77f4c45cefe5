// The weight formats. A block holds one group of inputs for the 16 outputs of a panel.
// Each format says how activations are prepared for it (`Input`), how to multiply a block by
// a few rows of them (`accumulate`), and how to read one weight back (`weight`).
#pragma once

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

// A core's bandwidth times the memory latency is about 2 KiB, and it reads two streams. Further
// ahead is slower: it holds up the hardware's own prefetcher.
constexpr int kPrefetchDistance = 1024;

template <int Group>
struct FloatInput {
  float values[Group];

  void assign(const float* x) { std::copy_n(x, Group, values); }
};

template <class Element>
struct FloatFormat {
  static constexpr int kGroup = 32, kRows = kFloatRows;
  static constexpr int kBlockBytes = kGroup * kTile * sizeof(Element);

  using Input = FloatInput<kGroup>;

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const uint8_t* block, const Input* inputs,
                                         Floats* totals) {
    const auto* weights = reinterpret_cast<const Element*>(block);
    Floats sums[Rows] = {};
    multiply_add(sums, inputs->values, kGroup, weights, kTile, kGroup,
                 weights + kPrefetchDistance / sizeof(Element));
    OUTRIDER_UNROLL
    for (int row = 0; row < Rows; ++row) totals[row] = totals[row] + sums[row];
  }

  static float weight(const uint8_t* block, int lane, int input) {
    return float(reinterpret_cast<const Element*>(block)[input * kTile + lane]);
  }
};

// FP8 (E4M3) or FP4 (E2M1) with a scale for each group, multiplied exactly as they are stored.
// Moved into the top of a float16, such a code is its own value times a power of two.
template <int Bits, int Group, class Scale>
struct MiniFloatFormat {
  static constexpr int kGroup = Group, kRows = kFloatRows, kCodeBytes = Group * kTile * Bits / 8;
  static constexpr int kBlockBytes = kCodeBytes + kTile * sizeof(Scale);
  static constexpr float kRebias = Bits == 8 ? 0x1p8f : 0x1p14f;

  using Input = FloatInput<Group>;

  // At 4 bits, a byte has an even input in its low nibble and the next in its high one.
  static OUTRIDER_INLINE Floats column(const uint8_t* block, int input) {
    const uint8_t* codes = block + input * Bits / 8 * kTile;
    const int to_top = Bits == 4 && input % 2 == 0 ? 12 : 8;
    return Bits == 8 ? load_minifloats<1, 0xbf80>(codes, to_top)
                     : load_minifloats<3, 0x8e00>(codes, to_top);
  }

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const uint8_t* block, const Input* inputs,
                                         Floats* totals) {
    Floats sums[Rows] = {};
#pragma GCC unroll 1
    for (int start = 0; start < Group; start += 4) {
      __builtin_prefetch(block + start * Bits / 8 * kTile + kPrefetchDistance);
      OUTRIDER_UNROLL
      for (int k = 0; k < 4; ++k) {
        const Floats weights = column(block + start * Bits / 8 * kTile, k);
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row)
          sums[row] = fma(inputs[row].values[start + k], weights, sums[row]);
      }
    }
    const Floats scales = load(reinterpret_cast<const Scale*>(block + kCodeBytes)) * kRebias;
    OUTRIDER_UNROLL
    for (int row = 0; row < Rows; ++row) totals[row] = fma(sums[row], scales, totals[row]);
  }

  static float weight(const uint8_t* block, int lane, int input) {
    float lanes[kTile];
    store(lanes, column(block, input) * kRebias *
                     load(reinterpret_cast<const Scale*>(block + kCodeBytes)));
    return lanes[lane];
  }
};

// A group of activations as int8, for weights whose stored codes are too large by `Offset`.
//
// AVX2 multiplies unsigned by signed bytes and adds adjacent products in saturating int16. The
// usual defence moves the weight's sign onto the activation, an extra instruction per multiply.
// Here the scale is chosen so that adjacent codes also *sum* to 128 at most, and 255 * 128 fits.
// Groups with an outlier, where the error matters, barely notice.
template <int Group, int Offset>
struct QuantizedInput {
  int8_t codes[Group];
  float scale;
  int32_t correction;  // cancels the weights' offset

  // Reads one float past the group.
  void assign(const float* x) {
    static constexpr float kEvenLanes[kTile] = {1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0};
    Floats bounds = 0;
    for (int i = 0; i < Group; i += kTile) {
      const Floats values = load(x + i), pairs = fma(load(x + i + 1), load(kEvenLanes), values);
      bounds = max(bounds, max(abs(values), abs(pairs)));
    }
    const float bound = std::max(largest(bounds), 1e-30f), inverse = 127 / bound;
    Floats total = 0;
    for (int i = 0; i < Group; i += kTile) {
      const Floats rounded = round(load(x + i) * inverse);
      store(codes + i, rounded);
      total = total + rounded;
    }
    scale = bound / 127;
    correction = -Offset * int32_t(sum(total));
  }

  // Four codes, in every lane.
  OUTRIDER_INLINE IntVector quad(int index) const {
    return read<int32_t>(codes + 4 * index) + IntVector{};
  }
};

// weight = (code - 2^(Bits - 1)) * scale. Each 32-bit lane holds one output's codes for four
// inputs, or eight at 4 bits, so a dot product needs no horizontal sum.
template <int Bits, int Group>
struct IntegerFormat {
  static constexpr int kGroup = Group, kRows = kIntegerRows, kOffset = 1 << (Bits - 1);
  static constexpr int kCodeBytes = Group * kTile * Bits / 8, kLines = kCodeBytes / kCacheLine;
  static constexpr int kBlockBytes = kCodeBytes + kTile * sizeof(Float16);
  static constexpr bool kFlipsSign = Bits == 8 && kSignedCodes;

  using Input = QuantizedInput<Group, kFlipsSign ? 0 : kOffset>;

  static const Float16* scales(const uint8_t* block) {
    return reinterpret_cast<const Float16*>(block + kCodeBytes);
  }

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const uint8_t* block, const Input* inputs,
                                         Floats* totals) {
    IntVector sums[Rows][kParts] = {};
    OUTRIDER_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const uint8_t* stored = block + line * kCacheLine;
      prefetch_here(stored + kPrefetchDistance);
      OUTRIDER_UNROLL
      for (int nibble = 0; nibble < 8 / Bits; ++nibble) {
        IntVector codes[kParts];
        OUTRIDER_UNROLL
        for (int part = 0; part < kParts; ++part) {
          codes[part] = unpack(read<IntVector>(stored + part * sizeof(IntVector)), nibble);
        }
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const IntVector quad = inputs[row].quad(line * 8 / Bits + nibble);
          OUTRIDER_UNROLL
          for (int part = 0; part < kParts; ++part) {
            sums[row][part] =
                (Bits == 8 ? dot_bytes : dot_nibbles)(sums[row][part], codes[part], quad);
          }
        }
      }
    }
    prefetch_here(block + kCodeBytes + kPrefetchDistance);
    const Floats weight_scales = load(scales(block));
    OUTRIDER_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Floats dots;
      OUTRIDER_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const IntVector dot = Bits == 8 ? sums[row][part] : finish_nibbles(sums[row][part]);
        dots.parts[part] = __builtin_convertvector(dot + inputs[row].correction, Vector);
      }
      totals[row] = fma(dots, weight_scales * inputs[row].scale, totals[row]);
    }
  }

  static OUTRIDER_INLINE IntVector unpack(IntVector stored, int nibble) {
    if constexpr (Bits == 4) return stored >> (4 * nibble) & 0x0f0f0f0f;
    return kFlipsSign ? stored ^ int32_t(0x80808080) : stored;
  }

  static float weight(const uint8_t* block, int lane, int input) {
    const int quad = input / 4, line = quad * Bits / 8;
    const int byte = block[line * kCacheLine + lane * 4 + input % 4];
    const int code = Bits == 8 ? byte : byte >> (quad % 2 * 4) & 15;
    return (code - kOffset) * float(scales(block)[lane]);
  }
};

// Calls body<Format>() with the matrix's format.
template <class Body>
void with_format(const Matrix& matrix, Body&& body) {
  if (matrix.format == Format::int4) return body.template operator()<IntegerFormat<4, 32>>();
  if (matrix.format == Format::int8) {
    if (matrix.group == 32) return body.template operator()<IntegerFormat<8, 32>>();
    return body.template operator()<IntegerFormat<8, 64>>();
  }
  if (matrix.format == Format::fp4)
    return body.template operator()<MiniFloatFormat<4, 32, BFloat16>>();
  if (matrix.format == Format::fp8) {
    if (matrix.group == 32) return body.template operator()<MiniFloatFormat<8, 32, float>>();
    return body.template operator()<MiniFloatFormat<8, 128, float>>();
  }
  with_element(matrix.format,
               [&]<class Element>() { body.template operator()<FloatFormat<Element>>(); });
}

}  // namespace outrider::OUTRIDER_ISA
