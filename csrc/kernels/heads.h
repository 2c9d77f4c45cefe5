// Cutting heads apart and putting them together, with their norms and rotations.
#pragma once

#include <numeric>

#include "cache.h"

namespace outrider::OUTRIDER_ISA {

inline void rotate(const Rotation& rotation, size_t position, float* head) {
  const int half = rotation.size / 2;
  const float *cosines = rotation.table + position * rotation.size, *sines = cosines + half;
  const float sign = rotation.inverse ? -1 : 1;
  const auto turn = [&](float* __restrict xs, float* __restrict ys, int step) {
    for (int i = 0; i < half; ++i) {
      const float x = xs[i * step], y = ys[i * step], cosine = cosines[i], sine = sines[i] * sign;
      xs[i * step] = x * cosine - y * sine, ys[i * step] = y * cosine + x * sine;
    }
  };
  // With a constant step, the compiler vectorises the loop.
  head += rotation.offset;
  rotation.interleaved ? turn(head, head + 1, 2) : turn(head, head + half, 1);
}

inline void execute(const Place& op, Worker& worker) {
  auto* centered = static_cast<float*>(worker.own_scratch(op.width * sizeof(float)));
  worker.split(*op.rows, [&](size_t row) {
    for (size_t head = row * op.heads; head < (row + 1) * op.heads; ++head) {
      const float* x = op.x + (op.indices ? op.indices[row] : head) * op.x_stride;
      float* out = op.out + head * op.out_stride;
      if (op.bias != nullptr) {
        const float mean = std::accumulate(x, x + op.width, 0.0f) / op.width;
        for (int i = 0; i < op.width; ++i) centered[i] = x[i] - mean;
        normalize(centered, op.width, op.norm, out, op.width);
        for (int i = 0; i < op.width; ++i) out[i] += op.bias[i];
      } else {
        normalize(x, op.width, op.norm, out, op.width);
      }
      if (op.rotation.table != nullptr) rotate(op.rotation, op.positions[row], out);
      if (op.gains == nullptr) continue;
      for (int i = 0; i < op.width; ++i) out[i] *= op.gains[op.positions[row]];
    }
  });
}

// Everything between the QKV projection and attention, in one pass.
inline void execute(const RotateAndStore& op, Worker& worker) {
  const int size = op.cache.head_size, heads = op.cache.heads, group = op.query_heads / heads;
  auto* key = static_cast<float*>(worker.own_scratch(size * sizeof(float)));
  with_cache_element(op.cache.format, [&]<class Element>() {
    const CacheView<Element> cache(op.cache);
    worker.split(*op.rows * heads, [&](int item) {
      const size_t row = item / heads;
      const int head = item % heads, kv_slot = op.kv_slots[row];
      const float* qkv = op.qkv + row * (op.query_heads + 2 * heads) * size;
      const auto embed_position = [&](int source, const Norm& norm, float* out) {
        normalize(qkv + source * size, size, norm, out, size);
        if (op.rotation.table != nullptr) rotate(op.rotation, op.positions[row], out);
      };
      for (int query = head * group; query < (head + 1) * group; ++query) {
        embed_position(query, op.query_norm, op.queries + (row * op.query_heads + query) * size);
      }
      if (!op.shard.holds(kv_slot)) return;
      embed_position(op.query_heads + head, op.key_norm, key);
      cache.write(op.shard.before(kv_slot), head, key,
                  qkv + (op.query_heads + heads + head) * size);
    });
  });
}

}  // namespace outrider::OUTRIDER_ISA
