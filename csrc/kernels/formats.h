// The weight formats. A block holds one group of inputs for the 16 outputs of a panel.
// Each format says how activations are prepared for it (`Input`), how to multiply blocks by
// a few rows of them (`accumulate`), and how to read one output's weights back (`read_back`).
#pragma once

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

// A core's bandwidth times the memory latency is about 2 KiB, and it reads two streams. Further
// ahead is slower: it holds up the hardware's own prefetcher.
constexpr int kPrefetchDistance = 1024;

// Rows that share a pass over a panel: their totals (6 KiB) sit in L1 beside the block, and every
// instruction set's tile height but one divides it.
constexpr int kBand = 48;

// The blocks that a tile multiplies, and for each of them the totals of the tile's rows.
struct Tile {
  const uint8_t* blocks[kPanels];
  Floats* totals[kPanels];
  bool has_offsets;
  Codebook codebook;
};

template <int Group>
struct FloatInput {
  float values[Group];

  void assign(const float* x) { std::copy_n(x, Group, values); }
};

template <class Element>
struct FloatFormat {
  static constexpr int kGroup = 32, kRows = kFloatRows;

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

  static void read_back(const Matrix&, const uint8_t* block, int lane, float* out) {
    const auto* weights = reinterpret_cast<const Element*>(block);
    for (int i = 0; i < kGroup; ++i) out[i] = float(weights[i * kTile + lane]);
  }
};

// FP8 (E4M3) with a scale for each group, multiplied exactly as it is stored.
template <int Group>
struct Fp8Format {
  static constexpr int kGroup = Group, kRows = kFloatRows, kCodeBytes = Group * kTile;

  using Input = FloatInput<Group>;

  // Makes up for what `load_fp8` leaves out.
  static OUTRIDER_INLINE Floats scales(const uint8_t* block) {
    return load(reinterpret_cast<const float*>(block + kCodeBytes)) * 0x1p8f;
  }

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const Tile& tile, const Input* inputs) {
    Floats sums[kPanels][Rows] = {};
#pragma GCC unroll 1
    for (int start = 0; start < Group; start += 4) {
      const int at = start * kTile;
      OUTRIDER_UNROLL
      for (const uint8_t* block : tile.blocks) __builtin_prefetch(block + at + kPrefetchDistance);
      OUTRIDER_UNROLL
      for (int k = 0; k < 4; ++k) {
        add_products(sums, inputs->values + start + k, Group,
                     [&](int panel) { return load_fp8(tile.blocks[panel] + at + k * kTile); });
      }
    }
    OUTRIDER_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const Floats factors = scales(tile.blocks[panel]);
      Floats* totals = tile.totals[panel];
      OUTRIDER_UNROLL
      for (int row = 0; row < Rows; ++row)
        totals[row] = fma(sums[panel][row], factors, totals[row]);
    }
  }

  static void read_back(const Matrix&, const uint8_t* block, int lane, float* out) {
    for (int i = 0; i < Group; ++i) out[i] = at(load_fp8(block + i * kTile) * scales(block), lane);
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
    scale = bound / 127 + 0 * sum(sums);  // so that a NaN is passed on, not hidden
    correction = -Offset * int32_t(sum(sums));
    total = sum(sums) * scale;
  }

  // Four codes, in every lane.
  OUTRIDER_INLINE IntVector quad(int index) const {
    return read<int32_t>(codes + 4 * index) + IntVector{};
  }
};

// What a code stands for.
enum class Levels {
  centred,  // itself, less half its range
  plain,    // itself
  fp4,      // an E2M1 float, doubled so that it is whole. Scales are powers of two, in a byte
  nvfp4,    // the same, with scales in FP8
  table,    // one of the codebook's levels, which span a byte
};

// weight = level * scale + offset. Each 32-bit lane holds one output's codes for four inputs, a
// quad, so a dot product needs no horizontal sum. Below 8 bits a line holds the low nibbles of two
// quads, and one more line holds the group's higher bits, if there are any.
template <int Bits, int Group, Levels Kind = Levels::centred>
struct IntegerFormat {
  static constexpr bool kIsFp4 = Kind == Levels::fp4 || Kind == Levels::nvfp4;
  static constexpr bool kIsWide = Bits == 8 || Kind == Levels::table;
  static constexpr int kGroup = Group, kRows = kIntegerRows;
  static constexpr int kOffset = kIsFp4    ? 12
                                 : kIsWide ? 128
                                           : (Kind == Levels::centred) << (Bits - 1);
  static constexpr int kQuadsInLine = Bits == 8 ? 1 : 2, kLines = Group / 4 / kQuadsInLine;
  static constexpr int kHighBits = Bits % 4, kCodeBytes = Group * kTile * Bits / 8;
  static constexpr bool kFlipsSign = kIsWide && kSignedCodes;
  // Such sums can start from the correction, which saves adding it.
  static constexpr bool kSumsAreWhole = kIsWide || !kNarrowSums;
  static constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                             12, 11, 10, 9,  8,  6,  4,  0};
  static_assert(kHighBits == 0 || kHighBits * Group / 4 == 8, "the high bits fill one line");
  static_assert(kIsWide || (kIsFp4 ? 24 : 1 << Bits) * Group / 4 <= 256, "see dot_nibbles");

  using Input = QuantizedInput<Group, kFlipsSign ? 0 : kOffset>;
  using Sums = IntVector[kPanels * kParts];

  static OUTRIDER_INLINE Floats scales(const uint8_t* block) {
    if constexpr (Kind == Levels::nvfp4) return load_fp8(block + kCodeBytes) * 0x1p7f;
    if constexpr (kIsFp4) return load_powers_of_two(block + kCodeBytes) * 0.5f;
    return load(reinterpret_cast<const Float16*>(block + kCodeBytes));
  }

  static OUTRIDER_INLINE Floats offsets(const uint8_t* block) {
    return load(reinterpret_cast<const Float16*>(block + kCodeBytes) + kTile);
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
          codes[i] = unpack(tile.blocks[i / kParts] + i % kParts * sizeof(IntVector), index,
                            tile.codebook);
        }
        OUTRIDER_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const IntVector quad = inputs[row].quad(index);
          OUTRIDER_UNROLL
          for (int i = 0; i < kPanels * kParts; ++i) {
            sums[row][i] = (kIsWide ? dot_bytes : dot_nibbles)(sums[row][i], codes[i], quad);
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
      const Floats weight_scales = scales(block);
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
      const Floats weight_offsets = offsets(block);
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

  static OUTRIDER_INLINE IntVector unpack(const uint8_t* lanes, int quad,
                                          const Codebook& codebook) {
    constexpr int32_t kFlip = kFlipsSign ? 0x80808080 : 0;
    const auto stored = read<IntVector>(lanes + quad / kQuadsInLine * kCacheLine);
    if constexpr (Bits == 8) return stored ^ kFlip;
    const IntVector low = stored >> quad % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kIsFp4) return look_up(kFp4Levels, low);
    if constexpr (Kind == Levels::table) return look_up(codebook.levels, low) ^ kFlip;
    if constexpr (kHighBits == 0) return low;
    const auto high = read<IntVector>(lanes + kLines * kCacheLine);
    const int up = 4 - quad * kHighBits;
    return low | ((up >= 0 ? high << up : high >> -up) & ((1 << kHighBits) - 1) * 0x10101010);
  }

  static void read_back(const Matrix& matrix, const uint8_t* block, int lane, float* out) {
    const uint8_t* lanes = block + lane / kLanes * sizeof(IntVector);
    const float scale = at(scales(block), lane);
    for (int i = 0; i < Group; ++i) {
      const IntVector quads = unpack(lanes, i / 4, matrix.codebook);
      const int level = uint8_t(quads[lane % kLanes] >> i % 4 * 8) ^ (kFlipsSign ? 128 : 0);
      out[i] = (level - kOffset) * scale;
      if (matrix.has_offsets) out[i] += at(offsets(block), lane);
    }
  }
};

}  // namespace outrider::OUTRIDER_ISA
