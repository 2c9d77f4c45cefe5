// The formats that weights are kept in, and a matrix of them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>

namespace outrider {

constexpr int kTile = 16;  // lanes of the logical vector that all kernels are written for
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// clang-format off
enum class Format {
  float32, bfloat16, float16, int8, int6, int5, int4, fp8, fp4, q4_1, q5_1, iq4_nl, nvfp4,
  superblock
};
// clang-format on

inline size_t bits(Format format) {
  constexpr size_t kBits[] = {32, 16, 16, 8, 6, 5, 4, 8, 4, 4, 5, 4, 4};
  return kBits[int(format)];
}

// 256 weights with two levels of scales, as `Layout` in quant/layouts.py defines them:
//
//   weight = scale * unit * (slope * step + intercept) * (level - zero) + offset * minimum
struct Superblock {
  const char* name;
  int bits;       // of a code
  int zero, top;  // the level that stands for 0, and the highest
  int step_bits, step_inputs, slope = 1, intercept = 0;
  float unit = 1;
  bool has_minima = false;
  int span = 1;       // the weights that a code stands for; several make it a lattice's index
  int flag_bits = 0;  // for 32 weights of a lattice

  static constexpr int kInputs = 256, kRun = 32, kRuns = kInputs / kRun;

  constexpr bool has_levels() const { return top >= 1 << bits || span > 1; }
  constexpr int fold() const { return span == 8 ? 14 : 12; }  // see `Codebook`
  constexpr int steps() const { return kInputs / step_inputs; }
  // Where each field begins, in bits. The codes come first, and the float16 scales last.
  constexpr int flags_at() const { return kInputs / span * bits; }
  constexpr int steps_at() const { return flags_at() + kRuns * flag_bits; }
  constexpr int minima_at() const { return steps_at() + steps() * step_bits; }
  constexpr int scale_at() const { return minima_at() + has_minima * steps() * step_bits; }
  constexpr int bytes() const { return scale_at() / 8 + 2 + 2 * has_minima; }
};

inline constexpr Superblock kSuperblocks[] = {
    {"Q2_K", 2, 0, 3, 4, 16, 1, 0, 1, true},
    {"Q3_K", 3, 4, 7, 6, 16, 1, -32},
    {"Q4_K", 4, 0, 15, 6, 32, 1, 0, 1, true},
    {"Q5_K", 5, 0, 31, 6, 32, 1, 0, 1, true},
    {"Q6_K", 6, 32, 63, 8, 16, 1, -128},
    {"IQ4_XS", 4, 128, 241, 6, 32, 1, -32},
    {"IQ3_S", 9, 15, 30, 4, 32, 2, 1, 1, false, 4, 32},
    {"IQ3_XXS", 8, 62, 124, 4, 32, 2, 1, 0.25f, false, 4, 28},
    {"IQ2_S", 10, 43, 86, 4, 16, 2, 1, 0.125f, false, 8, 32},
    {"IQ2_XS", 9, 43, 86, 4, 16, 2, 1, 0.125f, false, 8, 28},
    {"IQ2_XXS", 8, 43, 86, 4, 32, 2, 1, 0.125f, false, 8, 28},
    {"IQ1_M", 11, 9, 18, 3, 16, 2, 1, 0.125f, false, 8, 4},
    {"IQ1_S", 11, 9, 18, 3, 32, 2, 1, 0.125f, false, 8, 1},
};

// For codes that are not their own levels: quant/codebooks.py.
struct Codebook {
  const uint8_t* levels = nullptr;    // 16 of them
  const uint32_t* lattice = nullptr;  // for each code, a nibble for each of its weights
  const uint16_t* folded = nullptr;   // the same in half the space: point | point >> fold()
};

// clang-format off
enum class Function {
  identity, silu, gelu, gelu_tanh, relu2, sigmoid, tanh, signed_root, quick_gelu, plus_one,
  soft_cap, situ
};
// clang-format on

// Both are defined in ops/types.py.
struct Curve {
  Function function = Function::identity;
  float limit = kInfinity;

  bool operator==(const Curve&) const = default;
};

struct Activation {
  Curve first;
  bool gated = false;  // the first half of the matrix has the gate rows, and the second the up rows
  Curve second = {};

  bool operator==(const Activation&) const = default;
};

// A weight matrix in two halves, each a series of panels of 16 outputs. A panel is a series of
// blocks, one for each group of inputs, as quant/panels.py lays them out.
struct Matrix {
  const uint8_t* halves[2];
  size_t panel_stride;
  Format format;
  int outputs, inputs;
  int group;  // inputs per block
  Activation activation;
  const float* bias = nullptr;     // optional: one for each lane of each panel
  const float* gains = nullptr;    // optional, like the bias: factors on the weights
  bool has_offsets = false;        // each block ends with 16 of them, as float16
  const int32_t* order = nullptr;  // optional: the input that each column multiplies
  int lead = 0;                    // columns of the first block that come before the inputs
  int superblock = 0;              // which one, in that format
  Codebook codebook = {};
  // With several NUMA nodes, each has this many panels of each half, at this distance from the
  // last.
  int node_panels = std::numeric_limits<int>::max();
  size_t node_stride = 0;

  int groups() const { return ceil_div(lead + inputs, group); }
  int panels() const {
    return ceil_div(outputs, activation.gated ? kTile : 2 * kTile);
  }  // in a half

  // The second half may be a panel short. Another then stands in, and its results are dropped.
  const uint8_t* panel(int half, int index) const {
    const bool exists = activation.gated || (half * panels() + index) * kTile < outputs;
    return halves[exists ? half : 0] + index / node_panels * node_stride +
           index % node_panels * panel_stride;
  }

  size_t block_bytes() const {
    if (format == Format::superblock) return kTile * kSuperblocks[superblock].bytes();
    const bool is_fp4 = format == Format::fp4 || format == Format::nvfp4;
    const int scale = format == Format::fp8 ? 4 : is_fp4 ? 1 : bits(format) > 8 ? 0 : 2;
    return kTile * (group * bits(format) / 8 + scale + 2 * has_offsets);
  }
};

}  // namespace outrider
