// The weight formats. A block holds one group of inputs for the 16 outputs of a panel.
// Each format says how activations are prepared for it (`Input`), how to multiply blocks by
// a few rows of them (`accumulate`), and how to read one weight back (`weight`).
#pragma once

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

// A core's bandwidth times the memory latency is about 2 KiB, and it reads two streams. Further
// ahead is slower: it holds up the hardware's own prefetcher.
constexpr int kPrefetchDistance = 1024;

// The blocks that a tile multiplies, and for each of them the totals of the tile's rows.
struct Tile {
  const uint8_t* blocks[kPanels];
  Floats* totals[kPanels];
  bool has_offsets;
};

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
  static OUTRIDER_INLINE void accumulate(const Tile& tile, const Input* inputs) {
    const Element *weights[kPanels], *upcoming[kPanels];
    OUTRIDER_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      weights[panel] = reinterpret_cast<const Element*>(tile.blocks[panel]);
      upcoming[panel] = weights[panel] + kPrefetchDistance / sizeof(Element);
    }
    Floats sums[kPanels][Rows] = {};
    multiply_add(sums, inputs->values, kGroup, weights, kTile, kGroup, upcoming);
    for_each_sum(sums, [&](Floats sum, int panel, int row) {
      tile.totals[panel][row] = tile.totals[panel][row] + sum;
    });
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

  static OUTRIDER_INLINE Floats scales(const uint8_t* block) {
    return load(reinterpret_cast<const Scale*>(block + kCodeBytes));
  }

  // At 4 bits, a byte has an even input in its low nibble and the next in its high one.
  static OUTRIDER_INLINE Floats column(const uint8_t* block, int input) {
    const uint8_t* codes = block + input * Bits / 8 * kTile;
    const int to_top = Bits == 4 && input % 2 == 0 ? 12 : 8;
    return Bits == 8 ? load_minifloats<1, 0xbf80>(codes, to_top)
                     : load_minifloats<3, 0x8e00>(codes, to_top);
  }

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const Tile& tile, const Input* inputs) {
    Floats sums[kPanels][Rows] = {};
#pragma GCC unroll 1
    for (int start = 0; start < Group; start += 4) {
      const int at = start * Bits / 8 * kTile;
      OUTRIDER_UNROLL
      for (const uint8_t* block : tile.blocks) __builtin_prefetch(block + at + kPrefetchDistance);
      OUTRIDER_UNROLL
      for (int k = 0; k < 4; ++k) {
        add_products(sums, inputs->values + start + k, Group,
                     [&](int panel) { return column(tile.blocks[panel] + at, k); });
      }
    }
    OUTRIDER_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const Floats factors = scales(tile.blocks[panel]) * kRebias;
      Floats* totals = tile.totals[panel];
      OUTRIDER_UNROLL
      for (int row = 0; row < Rows; ++row)
        totals[row] = fma(sums[panel][row], factors, totals[row]);
    }
  }

  static float weight(const uint8_t* block, int lane, int input) {
    float lanes[kTile];
    store(lanes, column(block, input) * kRebias * scales(block));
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
  int32_t correction;  // cancels the codes' offset
  float total;         // of the group's values, which multiplies the weights' own offsets

  // Reads one float past the group.
  void assign(const float* x) {
    static constexpr float kEvenLanes[kTile] = {1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0};
    Floats bounds = 0;
    for (int i = 0; i < Group; i += kTile) {
      const Floats values = load(x + i), pairs = fma(load(x + i + 1), load(kEvenLanes), values);
      bounds = max(bounds, max(abs(values), abs(pairs)));
    }
    const float bound = std::max(largest(bounds), 1e-30f), inverse = 127 / bound;
    Floats sums = 0;
    for (int i = 0; i < Group; i += kTile) {
      const Floats rounded = round(load(x + i) * inverse);
      store(codes + i, rounded);
      sums = sums + rounded;
    }
    scale = bound / 127;
    correction = -Offset * int32_t(sum(sums));
    total = sum(sums) * scale;
  }

  // Four codes, in every lane.
  OUTRIDER_INLINE IntVector quad(int index) const {
    return read<int32_t>(codes + 4 * index) + IntVector{};
  }
};

// A block's offsets follow what the format itself keeps in it.
template <class Format>
const Float16* offsets(const uint8_t* block) {
  return reinterpret_cast<const Float16*>(block + Format::kBlockBytes);
}

// weight = (code - 2^(Bits - 1)) * scale. Each 32-bit lane holds one output's codes for four
// inputs, a quad, so a dot product needs no horizontal sum. Below 8 bits a line holds the low
// nibbles of two quads, and one more line holds the group's higher bits, if there are any.
//
// With `IsFp4`, a code picks twice its value from a table, so that it is a whole number too.
template <int Bits, int Group, bool IsFp4 = false>
struct IntegerFormat {
  static constexpr int kGroup = Group, kRows = kIntegerRows, kOffset = IsFp4 ? 12 : 1 << (Bits - 1);
  static constexpr int kQuadsInLine = Bits == 8 ? 1 : 2, kLines = Group / 4 / kQuadsInLine;
  static constexpr int kHighBits = Bits % 4, kCodeBytes = Group * kTile * Bits / 8;
  static constexpr int kBlockBytes = kCodeBytes + kTile * sizeof(Float16);
  static constexpr bool kFlipsSign = Bits == 8 && kSignedCodes;
  // Such sums can start from the correction, which saves adding it.
  static constexpr bool kSumsAreWhole = Bits == 8 || !kNarrowSums;
  static constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                             12, 11, 10, 9,  8,  6,  4,  0};
  static_assert(kHighBits == 0 || kHighBits * Group / 4 == 8, "the high bits fill one line");
  static_assert(Bits == 8 || (2 * kOffset << 7) * (Group / 4) <= 1 << 15, "see dot_nibbles");

  using Input = QuantizedInput<Group, kFlipsSign ? 0 : kOffset>;
  using Sums = IntVector[kPanels * kParts];

  static const Float16* scales(const uint8_t* block) {
    return reinterpret_cast<const Float16*>(block + kCodeBytes);
  }

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const Tile& tile, const Input* inputs) {
    Sums sums[Rows];
    OUTRIDER_UNROLL
    for (int row = 0; row < Rows; ++row) {
      OUTRIDER_UNROLL
      for (IntVector& sum : sums[row])
        sum = IntVector{} + (kSumsAreWhole ? inputs[row].correction : 0);
    }
    OUTRIDER_UNROLL
    for (int line = 0; line < kLines; ++line) {
      prefetch(tile, line * kCacheLine);
      OUTRIDER_UNROLL
      for (int index = line * kQuadsInLine; index < (line + 1) * kQuadsInLine; ++index) {
        IntVector codes[kPanels * kParts];
        OUTRIDER_UNROLL
        for (int i = 0; i < kPanels * kParts; ++i) {
          codes[i] = unpack(tile.blocks[i / kParts] + i % kParts * sizeof(IntVector), index);
        }
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const IntVector quad = inputs[row].quad(index);
          OUTRIDER_UNROLL
          for (int i = 0; i < kPanels * kParts; ++i) {
            sums[row][i] = (Bits == 8 ? dot_bytes : dot_nibbles)(sums[row][i], codes[i], quad);
          }
        }
      }
    }
    if (kHighBits) prefetch(tile, kLines * kCacheLine);
    prefetch(tile, kCodeBytes);
    add_scaled(tile, inputs, sums);
  }

  template <int Rows>
  static OUTRIDER_INLINE void add_scaled(const Tile& tile, const Input* inputs,
                                         const Sums (&sums)[Rows]) {
    OUTRIDER_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const uint8_t* block = tile.blocks[panel];
      const Floats weight_scales = IsFp4 ? load(scales(block)) * 0.5f : load(scales(block));
      OUTRIDER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        Floats dots, &total = tile.totals[panel][row];
        OUTRIDER_UNROLL
        for (int part = 0; part < kParts; ++part) {
          IntVector dot = sums[row][panel * kParts + part];
          if (!kSumsAreWhole) dot = finish_nibbles(dot) + inputs[row].correction;
          dots.parts[part] = __builtin_convertvector(dot, Vector);
        }
        total = fma(dots, weight_scales * inputs[row].scale, total);
      }
      if (!tile.has_offsets) continue;
      const Floats weight_offsets = load(offsets<IntegerFormat>(block));
      OUTRIDER_UNROLL
      for (int row = 0; row < Rows; ++row) {
        Floats& total = tile.totals[panel][row];
        total = fma(weight_offsets, inputs[row].total, total);
      }
    }
  }

  static OUTRIDER_INLINE void prefetch(const Tile& tile, int at) {
    OUTRIDER_UNROLL
    for (const uint8_t* block : tile.blocks) prefetch_here(block + at + kPrefetchDistance);
  }

  static OUTRIDER_INLINE IntVector unpack(const uint8_t* lanes, int quad) {
    const auto stored = read<IntVector>(lanes + quad / kQuadsInLine * kCacheLine);
    if constexpr (Bits == 8) return kFlipsSign ? stored ^ int32_t(0x80808080) : stored;
    const IntVector low = stored >> quad % 2 * 4 & 0x0f0f0f0f;
    if constexpr (IsFp4) return look_up(kFp4Levels, low);
    if constexpr (kHighBits == 0) return low;
    const auto high = read<IntVector>(lanes + kLines * kCacheLine);
    const int up = 4 - quad * kHighBits;
    return low | ((up >= 0 ? high << up : high >> -up) & ((1 << kHighBits) - 1) * 0x10101010);
  }

  static float weight(const uint8_t* block, int lane, int input) {
    const IntVector quads = unpack(block + lane / kLanes * sizeof(IntVector), input / 4);
    const int code = uint8_t(quads[lane % kLanes] >> input % 4 * 8) ^ (kFlipsSign ? 128 : 0);
    return (code - kOffset) * (IsFp4 ? 0.5f : 1) * float(scales(block)[lane]);
  }
};

// Calls body<Format>() with the matrix's format.
template <class Body>
void with_format(const Matrix& matrix, Body&& body) {
  if (matrix.format == Format::int4) {
    if (matrix.group == 32) return body.template operator()<IntegerFormat<4, 32>>();
    return body.template operator()<IntegerFormat<4, 64>>();
  }
  if (matrix.format == Format::int5) return body.template operator()<IntegerFormat<5, 32>>();
  if (matrix.format == Format::int6) return body.template operator()<IntegerFormat<6, 16>>();
  if (matrix.format == Format::int8) {
    if (matrix.group == 16) return body.template operator()<IntegerFormat<8, 16>>();
    if (matrix.group == 32) return body.template operator()<IntegerFormat<8, 32>>();
    return body.template operator()<IntegerFormat<8, 64>>();
  }
  if (matrix.format == Format::mxfp4) return body.template operator()<IntegerFormat<4, 32, true>>();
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
