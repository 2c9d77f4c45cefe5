// The formats that weights are kept in, and a matrix of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

namespace outrider {

constexpr int kTile = 16;  // lanes of the logical vector that all kernels are written for
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// mxfp4 has fp4's codes, but multiplies them as integers.
enum class Format { float32, bfloat16, float16, int8, int6, int5, int4, fp8, fp4, mxfp4 };

enum class Function { identity, silu, gelu, gelu_tanh, relu2, sigmoid, tanh };

struct Activation {
  Function function = Function::identity;
  bool gated = false;  // the first half of the matrix has the gate rows, and the second the up rows
  float limit = kInfinity;

  bool operator==(const Activation&) const = default;
};

// A weight matrix as [half][panel of 16 outputs][group of inputs] blocks, in the order that the
// kernel reads them. ops/cpu/packing.py lays out the inside of a block.
struct Matrix {
  const uint8_t* blocks;
  Format format;
  int outputs, inputs;
  int group;  // inputs per block
  Activation activation;
  const float* bias = nullptr;     // optional: one for each lane of each panel
  bool has_offsets = false;        // each block ends with 16 of them, as float16
  const int32_t* order = nullptr;  // optional: the input that each column multiplies
  const Matrix* below = nullptr;   // optional: further outputs, in another format

  int groups() const { return ceil_div(inputs, group); }
  int panels() const {
    return ceil_div(outputs, activation.gated ? kTile : 2 * kTile);
  }  // in a half
  int all_outputs() const { return outputs + (below ? below->all_outputs() : 0); }
  int offset_bytes() const { return has_offsets ? 2 * kTile : 0; }  // in a block
};

inline size_t bits(Format format) {
  if (format == Format::int4 || format == Format::fp4 || format == Format::mxfp4) return 4;
  if (format == Format::int5) return 5;
  if (format == Format::int6) return 6;
  if (format == Format::int8 || format == Format::fp8) return 8;
  return format == Format::float32 ? 32 : 16;
}

}  // namespace outrider
