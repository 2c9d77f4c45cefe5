// The K and IQ types of GGUF, multiplied at their stored size.
//
// They are dear to unpack, so the loops are the other way round from `IntegerFormat`'s: a run of 32
// inputs is unpacked into registers once, and every row of the band passes over it.
#pragma once

#include "formats.h"

namespace outrider::OUTRIDER_ISA {

// One register's worth of a block's outputs.
template <int Which>
class UnpackedBlock {
 public:
  static constexpr Superblock kType = kSuperblocks[Which];
  static constexpr int kQuads = Superblock::kRun / 4;
  static constexpr int kStepsInRun = Superblock::kRun / kType.step_inputs;

  OUTRIDER_INLINE UnpackedBlock(const uint8_t* block, int part, const Codebook& codebook)
      : words_(block + part * sizeof(IntVector)),
        halves_(block + part * sizeof(WordVector)),
        codebook_(codebook) {
    const auto* scales = reinterpret_cast<const Float16*>(halves_ + kType.scale_at() / 8 * kTile);
    scale = widen(scales) * kType.unit;
    const Vector offset = kType.has_minima ? widen(scales + kTile) : scale * float(-kType.zero);
    unrolled<kType.steps()>([&]<int I>() {
      constexpr int kBits = kType.step_bits;
      steps[I] =
          IntVector(field<kType.steps_at() + I * kBits, kBits>()) * kType.slope + kType.intercept;
      IntVector multiple = steps[I];
      if constexpr (kType.has_minima)
        multiple = IntVector(field<kType.minima_at() + I * kBits, kBits>());
      offsets[I] = offset * __builtin_convertvector(multiple, Vector);
    });
    if constexpr (kType.span > 1) unpack_lattice();
  }

  // The levels of one run, four inputs to a lane.
  OUTRIDER_INLINE void levels(int run, IntVector (&quads)[kQuads]) const {
    if constexpr (kType.span == 1) {
      OUTRIDER_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        const auto codes = IntVector(code_bytes(0, kType.bits, run, i));
        quads[i] = kType.has_levels() ? look_up(codebook_.levels, codes) : codes;
      }
    } else {
      // Eight weights at a time: the lattice gives the low bits of their nibbles, and flags the
      // top.
      OUTRIDER_UNROLL
      for (int i = 0; i < 4; ++i) {
        const BitVector points = kType.span == 8
                                     ? gather(4 * run + i)
                                     : gather(8 * run + 2 * i) | gather(8 * run + 2 * i + 1) << 4;
        const BitVector nibbles = points | (flags_[run] << (3 - i) & 0x88888888);
        quads[2 * i] = look_up(codebook_.levels, IntVector(nibbles & 0x0f0f0f0f));
        quads[2 * i + 1] = look_up(codebook_.levels, IntVector(nibbles >> 4 & 0x0f0f0f0f));
      }
    }
  }

  // weight = scale * steps[i] * level + offsets[i]
  Vector scale, offsets[kType.steps()];
  IntVector steps[kType.steps()];

 private:
  static constexpr int kCodes = Superblock::kInputs / kType.span;
  static constexpr bool kPermutes = kType.bits <= kWordTableBits;

  // The fields may end in half a word.
  OUTRIDER_INLINE BitVector word(int index) const {
    if (kType.scale_at() % 32 == 0 || index < kType.scale_at() / 32) return whole_word(index);
    using Halves = uint16_t __attribute__((vector_size(sizeof(WordVector))));
    return __builtin_convertvector(read<Halves>(halves_ + index * kCacheLine), BitVector);
  }

  OUTRIDER_INLINE BitVector whole_word(int index) const {
    return read<BitVector>(words_ + index * kCacheLine);
  }

  template <int At, int Bits>
  OUTRIDER_INLINE BitVector field() const {
    BitVector value = word(At / 32) >> At % 32;
    if constexpr (At % 32 + Bits > 32) value |= word(At / 32 + 1) << (32 - At % 32);
    return At % 32 + Bits == 32 ? value : value & uint32_t((1ull << Bits) - 1);
  }

  // `count` bits, from bit `first` on, of the four codes of a quad. Codes are kept in planes of 8,
  // 4, 2 and 1 bits. Eight quads, an octet, take as many words of a plane as it has bits.
  OUTRIDER_INLINE BitVector code_bytes(int first, int count, int octet, int quad) const {
    BitVector bytes = {};
    int done = 0;
    OUTRIDER_UNROLL
    for (const int plane : {8, 4, 2, 1}) {
      if (!(count & plane)) continue;
      const BitVector stored =
          whole_word((first + done) * kCodes / 32 + octet * plane + quad * plane / 8);
      const int up = done - quad * plane % 8;
      bytes |=
          (up >= 0 ? stored << up : stored >> -up) & (((1u << plane) - 1) * 0x01010101u << done);
      done += plane;
    }
    return bytes;
  }

  // Spreads the indices out, two to a lane.
  OUTRIDER_INLINE void unpack_lattice() {
    constexpr int kQuadsOfCodes = kType.bits > 8 || kPermutes ? kCodes / 4 : 0;
    OUTRIDER_UNROLL
    for (int quad = 0; quad < kQuadsOfCodes; ++quad) {
      const BitVector low = whole_word(quad),
                      high = code_bytes(8, kType.bits - 8, quad / 8, quad % 8);
      pairs_[2 * quad] = (low & 0x00ff00ff) | (high << 8 & 0xff00ff00);
      pairs_[2 * quad + 1] = (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00);
    }
    if constexpr (kPermutes) {
#pragma GCC unroll 1
      for (BitVector& pair : pairs_) pair = look_up_words<kType.bits>(codebook_.folded, pair);
    }
    unrolled<Superblock::kRuns>([&]<int Run>() {
      BitVector flags = field<kType.flags_at() + Run * kType.flag_bits, kType.flag_bits>();
      if constexpr (kType.flag_bits == 28) {  // the eighth sign makes the parity even
        BitVector parity = flags ^ flags << 16;
        parity ^= parity << 8;
        flags |= (parity ^ parity << 4) & 0xf0000000;
      }
      flags_[Run] = kType.flag_bits == 1   ? -flags
                    : kType.flag_bits == 4 ? flags * 0x11111111
                                           : flags;
    });
  }

  // Scalar loads are no slower than any processor's gather.
  OUTRIDER_INLINE BitVector gather(int code) const {
    const BitVector& pair = pairs_[code / 4 * 2 + code % 2];
    if constexpr (kPermutes) {
      const BitVector folded = code % 4 / 2 ? pair >> 16 : pair & 0xffff;
      return (folded | folded << kType.fold()) & (kType.span == 8 ? 0x33333333 : 0x07070707);
    }
    const auto index = [&](int lane) -> size_t {
      if constexpr (kType.bits == 8) return words_[code / 4 * kCacheLine + 4 * lane + code % 4];
      return reinterpret_cast<const uint16_t*>(&pair)[2 * lane + code % 4 / 2];
    };
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return BitVector{codebook_.lattice[index(Lane)]...};
    }(std::make_integer_sequence<int, kLanes>{});
  }

  const uint8_t *words_, *halves_;
  const Codebook codebook_;
  BitVector flags_[Superblock::kRuns], pairs_[kType.span > 1 ? kCodes / 2 : 1];
};

template <int Which>
struct SuperblockFormat {
  using Block = UnpackedBlock<Which>;

  static constexpr Superblock kType = Block::kType;
  static constexpr int kGroup = Superblock::kInputs, kRows = kBand;
  static constexpr int kSteps = Block::kStepsInRun, kQuadsInStep = Block::kQuads / kSteps;
  static constexpr bool kFlipsSign = kType.top > 127 && kSignedCodes;
  // How many quads a narrow sum has room for: see `dot_nibbles`.
  static constexpr int kQuadsInSum =
      kNarrowSums ? std::min<int>(kQuadsInStep, std::bit_floor(255u / kType.top)) : kQuadsInStep;
  static_assert(!kFlipsSign || kSteps == 1, "the correction is for a whole run");

  struct Run : QuantizedInput<Superblock::kRun, kFlipsSign ? -128 : 0> {
    float step_totals[kSteps];
  };

  struct Input {
    Run runs[Superblock::kRuns];

    void assign(const float* x) {
      for (Run& run : runs) {
        run.assign(x);
        for (int i = 0; i < kSteps; ++i) {
          run.step_totals[i] =
              kSteps == 1 ? run.total : sum(load(run.codes + i * kTile)) * run.scale;
        }
        x += Superblock::kRun;
      }
    }
  };

  static OUTRIDER_INLINE void accumulate(const uint8_t* block, const Codebook& codebook,
                                         const Input* inputs, int height, Floats* totals) {
#pragma GCC unroll 1
    for (int part = 0; part < kParts; ++part) {
      const Block unpacked(block, part, codebook);
#pragma GCC unroll 1
      for (int run = 0; run < Superblock::kRuns; ++run) {
        prefetch(block, part * Superblock::kRuns + run);
        add_run(unpacked, run, inputs, height, &totals->parts[part]);
      }
    }
  }

  static void read_back(const Matrix& matrix, const uint8_t* block, int lane, float* out) {
    const Block unpacked(block, lane / kLanes, matrix.codebook);
    lane %= kLanes;
    for (int run = 0; run < Superblock::kRuns; ++run) {
      IntVector quads[Block::kQuads];
      unpacked.levels(run, quads);
      for (int i = 0; i < Superblock::kRun; ++i) {
        const int level = uint8_t(quads[i / 4][lane] >> i % 4 * 8);
        const int step = run * kSteps + i / kType.step_inputs;
        *out = unpacked.scale[lane] * unpacked.steps[step][lane] * (level - kType.zero);
        *out++ += kType.has_minima ? unpacked.offsets[step][lane] : 0;
      }
    }
  }

 private:
  // A block is not read in order, so a share of a later one is fetched with each run.
  static OUTRIDER_INLINE void prefetch(const uint8_t* block, int share) {
    constexpr int kBytes = kTile * kType.bytes(), kShares = kParts * Superblock::kRuns;
    constexpr int kLines = ceil_div(kBytes, kShares * kCacheLine);
    OUTRIDER_UNROLL
    for (int line = 0; line < kLines; ++line) {
      prefetch_here(block + 2 * kBytes + (share * kLines + line) * kCacheLine);
    }
  }

  static OUTRIDER_INLINE void add_run(const Block& block, int run, const Input* inputs, int height,
                                      Vector* totals) {
    IntVector quads[Block::kQuads], factors[kSteps];
    block.levels(run, quads);
    OUTRIDER_UNROLL
    for (IntVector& quad : quads) quad ^= int32_t(kFlipsSign ? 0x80808080 : 0);
    // Two steps in a run are applied to the integers, and a single one joins the scale.
    const IntVector* steps = block.steps + run * kSteps;
    const Vector scale =
        kSteps > 1 ? block.scale : block.scale * __builtin_convertvector(*steps, Vector);
    OUTRIDER_UNROLL
    for (int i = 0; i < kSteps; ++i)
      factors[i] = kNarrowSums ? (steps[i] & 0xffff) | steps[i] << 16 : steps[i];
    int row = 0;
    do {
      const Run& input = inputs[row].runs[run];
      __builtin_prefetch(&inputs[height + row].runs[run]);  // the next block's
      IntVector dot = IntVector{} + (kFlipsSign ? input.correction : 0);
      OUTRIDER_UNROLL
      for (int first = 0; first < Block::kQuads; first += kQuadsInSum) {
        IntVector sums = {};
        OUTRIDER_UNROLL
        for (int i = first; i < first + kQuadsInSum; ++i)
          sums = dot_nibbles(sums, quads[i], input.quad(i));
        dot +=
            kSteps > 1 ? finish_nibbles(sums, factors[first / kQuadsInStep]) : finish_nibbles(sums);
      }
      Vector total = totals[row * kParts];
      OUTRIDER_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        total = fma(block.offsets[run * kSteps + i], input.step_totals[i] - Vector{}, total);
      }
      totals[row * kParts] = fma(__builtin_convertvector(dot, Vector), scale * input.scale, total);
    } while (++row < height);
  }
};

}  // namespace outrider::OUTRIDER_ISA
