// Hyper-connections: a residual of several streams, mixed anew around every block.
#pragma once

#include "elementwise.h"

namespace outrider::OUTRIDER_ISA {

// Part 0 of a row's mix gates the streams into the block, 1 gates its update, and 2 mixes streams.
inline float mix_logit(const HyperMix& mix, size_t row, int part, int index) {
  const int at = part * mix.streams + index;
  return mix.mix[row * mix.width + at] * mix.scale[part] + mix.base[at];
}

inline void execute(const HyperGates& op, Worker& worker) {
  worker.split(*op.rows, [&](size_t row) {
    for (int i = 0; i < op.mix.streams; ++i) {
      op.out[row * op.mix.streams + i] =
          first(sigmoid(mix_logit(op.mix, row, 0, i))) + op.mix.epsilon;
    }
  });
}

// Sinkhorn's iteration towards a matrix whose rows and columns each sum to one.
inline void stream_mixture(const HyperMerge& op, size_t row, float* matrix) {
  const int n = op.mix.streams;
  const auto divide_by_sums = [&](int across, int along, float epsilon) {
    for (int i = 0; i < n; ++i) {
      float total = epsilon;
      for (int j = 0; j < n; ++j) total += matrix[i * across + j * along];
      for (int j = 0; j < n; ++j) matrix[i * across + j * along] /= total;
    }
  };
  for (int i = 0; i < n * n; ++i) matrix[i] = mix_logit(op.mix, row, 2, i);
  for (float* logits = matrix; logits < matrix + n * n; logits += n) {
    const float peak = *std::max_element(logits, logits + n);
    for (int j = 0; j < n; ++j) logits[j] = first(exp(Floats(logits[j] - peak)));
  }
  divide_by_sums(n, 1, 0);
  for (int i = 0; i < n * n; ++i) matrix[i] += op.mix.epsilon;
  for (int iteration = 0; iteration < op.iterations; ++iteration) {
    if (iteration > 0) divide_by_sums(n, 1, op.mix.epsilon);
    divide_by_sums(1, n, op.mix.epsilon);
  }
}

inline void execute(const HyperMerge& op, Worker& worker) {
  const int n = op.mix.streams;
  auto* matrix = static_cast<float*>(worker.own_scratch(n * n * sizeof(float)));
  worker.split(*op.rows, [&](size_t row) {
    stream_mixture(op, row, matrix);
    for (int to = 0; to < n; ++to) {
      const float gate = 2 * first(sigmoid(mix_logit(op.mix, row, 1, to)));
      for (int i = 0; i < op.width; i += kTile) {
        const int left = op.width - i;
        Floats total = load(op.update + row * op.width + i, left) * gate;
        for (int from = 0; from < n; ++from) {
          const Floats stream = load(op.streams + (row * n + from) * op.width + i, left);
          total = fma(stream, matrix[from * n + to], total);
        }
        store(op.out + (row * n + to) * op.width + i, total, left);
      }
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
