// Quantises weights at load, as quant/quantize.py defines it.
#pragma once

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

template <int Bits>
OUTRIDER_INLINE Floats to_levels(Floats weights, float inverse_scale) {
  constexpr float kOffset = 1 << (Bits - 1);
  return round(min(max(weights * inverse_scale, -kOffset), kOffset - 1));
}

inline float inverse_or_zero(float x) { return std::fabs(x) > 1e-30f ? 1 / x : 0; }

// The weight furthest from zero; the positive one in a tie.
inline float extreme(const float* weights, int group) {
  Floats highs = 0, lows = 0;
  for (int i = 0; i < group; i += kTile) {
    highs = max(highs, load(weights + i)), lows = max(lows, 0 - load(weights + i));
  }
  const float high = largest(highs), low = largest(lows);
  return high >= low ? high : -low;
}

// Tries several levels for the extreme weight, and keeps the least-squares scale that fits best.
template <int Bits>
float searched_scale(const float* weights, int group) {
  const float inverse_extreme = inverse_or_zero(extreme(weights, group));
  float best_fit = 0, best_scale = 0;
  constexpr float kLowest = -(1 << (Bits - 1));
  for (float level = kLowest + 1; level >= kLowest - 1; level -= 0.25f) {
    Floats products = 0, squares = 0;
    for (int i = 0; i < group; i += kTile) {
      const Floats values = load(weights + i),
                   levels = to_levels<Bits>(values, level * inverse_extreme);
      products = fma(levels, values, products), squares = fma(levels, levels, squares);
    }
    const float product = sum(products), scale = product * inverse_or_zero(sum(squares));
    if (scale * product > best_fit) best_fit = scale * product, best_scale = scale;
  }
  return best_scale;
}

template <int Bits>
void quantize_group(const float* weights, int group, uint8_t* codes, uint16_t& stored) {
  const Float16 scale(Bits < 8 ? searched_scale<Bits>(weights, group)
                               : extreme(weights, group) / -128);
  const float inverse = inverse_or_zero(float(scale));
  stored = scale.bits;
  for (int i = 0; i < group; i += kTile) {
    int8_t levels[kTile];
    store(levels, to_levels<Bits>(load(weights + i), inverse));
    for (int lane = 0; lane < kTile; ++lane) codes[i + lane] = levels[lane] + (1 << (Bits - 1));
  }
}

inline void execute(const Quantize& op, Worker& worker) {
  const auto quantize = op.format == Format::int4   ? quantize_group<4>
                        : op.format == Format::int5 ? quantize_group<5>
                                                    : quantize_group<8>;
  const size_t padded = round_up(op.inputs, op.group);
  auto* weights = static_cast<float*>(worker.own_scratch(padded * sizeof(float)));
  std::fill(weights + op.inputs, weights + padded, 0.0f);
  worker.split(op.rows, [&](size_t row) {
    with_element(op.stored, [&]<class Element>() {
      const auto* stored = reinterpret_cast<const Element*>(op.weights + row * op.row_stride);
      int i = 0;
      for (; i + kTile <= op.inputs; i += kTile) store(weights + i, load(stored + i));
      for (; i < op.inputs; ++i) weights[i] = float(stored[i]);
    });
    for (size_t i = 0, at = row * padded; i < padded; i += op.group, at += op.group) {
      quantize(weights + i, op.group, op.codes + at, op.scales[at / op.group]);
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
