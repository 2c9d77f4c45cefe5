// Cutting heads apart and putting them together, with their norms and rotations.
#pragma once

#include <numeric>

#include "../sparse_ops.h"
#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

inline void apply(const Rotation& rotation, size_t position, float* head) {
  if (rotation.table == nullptr) return;
  const int half = rotation.size / 2;
  const float *cosines = rotation.table + position * rotation.size, *sines = cosines + half;
  const int step = rotation.interleaved ? 2 : 1, partner = rotation.interleaved ? 1 : half;
  for (int i = 0; i < half; ++i) {
    float* pair = head + rotation.offset + i * step;
    const float x = pair[0], y = pair[partner], sine = rotation.inverse ? -sines[i] : sines[i];
    pair[0] = x * cosines[i] - y * sine;
    pair[partner] = y * cosines[i] + x * sine;
  }
}

inline void execute(const PlaceHeads& op, Worker& worker) {
  auto* centered = static_cast<float*>(worker.own_scratch(op.width * sizeof(float)));
  worker.split(*op.rows, [&](size_t row) {
    for (size_t head = row * op.heads; head < (row + 1) * op.heads; ++head) {
      const float* x = op.x + head * op.x_stride;
      float* out = op.out + head * op.out_stride;
      if (op.bias != nullptr) {
        const float mean = std::accumulate(x, x + op.width, 0.0f) / op.width;
        for (int i = 0; i < op.width; ++i) centered[i] = x[i] - mean;
        normalize(centered, op.width, op.norm, out, op.width);
        for (int i = 0; i < op.width; ++i) out[i] += op.bias[i];
      } else {
        normalize(x, op.width, op.norm, out, op.width);
      }
      apply(op.rotation, op.positions[row], out);
      if (op.gains == nullptr) continue;
      for (int i = 0; i < op.width; ++i) out[i] *= op.gains[op.positions[row]];
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
