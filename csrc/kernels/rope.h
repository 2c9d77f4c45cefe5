// Everything between the QKV projection and attention, in one pass.
#pragma once

#include "cache.h"

namespace outrider::OUTRIDER_ISA {

// Dimension i turns with dimension i + size / 2.
inline void rotate(float* head, const float* rotation, int size) {
  const int half = size / 2;
  for (int i = 0; i < half; i += kTile) {
    const int left = half - i;
    const Floats cos = load(rotation + i, left), sin = load(rotation + half + i, left);
    const Floats x = load(head + i, left), y = load(head + half + i, left);
    store(head + i, x * cos - y * sin, left);
    store(head + half + i, y * cos + x * sin, left);
  }
}

inline void execute(const RotateAndStore& op, Worker& worker) {
  const int size = op.cache.head_size, heads = op.cache.heads, group = op.query_heads / heads;
  auto* key = static_cast<float*>(worker.own_scratch(size * sizeof(float)));
  with_cache_element(op.cache.format, [&]<class Element>() {
    const CacheView<Element> cache(op.cache);
    worker.split(*op.rows * heads, [&](int item) {
      const size_t row = item / heads;
      const int head = item % heads, slot = op.slots[row];
      const float* qkv = op.qkv + row * (op.query_heads + 2 * heads) * size;
      const auto embed_position = [&](int source, const Norm& norm, float* out) {
        normalize(qkv + source * size, size, norm, out, size);
        rotate(out, op.rotations + size_t(op.positions[row]) * op.rotary_size, op.rotary_size);
      };
      for (int query = head * group; query < (head + 1) * group; ++query) {
        embed_position(query, op.query_norm, op.queries + (row * op.query_heads + query) * size);
      }
      if (!op.shard.holds(slot)) return;
      embed_position(op.query_heads + head, op.key_norm, key);
      cache.write(op.shard.before(slot), head, key, qkv + (op.query_heads + heads + head) * size);
    });
  });
}

}  // namespace outrider::OUTRIDER_ISA
