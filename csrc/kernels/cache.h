// Rounding into a cache, and addresses inside the key and value cache, whose layout ops.h gives.
#pragma once

#include <type_traits>

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

template <class Element>
constexpr bool kScaled = std::is_same_v<Element, int8_t>;

template <class Body>
void with_cache_element(Format format, Body&& body) {
  if (format == Format::int8) return body.template operator()<int8_t>();
  with_element(format, body);
}

// Writes `count` codes, `stride` apart, and returns their scale.
inline BFloat16 round_to_int8(const float* x, int count, int8_t* codes, int stride) {
  Floats peaks = 0;
  for (int i = 0; i < count; i += kTile) peaks = max(peaks, abs(load(x + i, count - i)));
  const BFloat16 scale(largest(peaks) / 127);
  const float divisor = float(scale) > 0 ? float(scale) : 1;
  for (int i = 0; i < count; i += kTile) {
    int8_t lanes[kTile];
    store(lanes, round(min(max(load(x + i, count - i) / divisor, -127), 127)));
    for (int lane = 0; lane < std::min(kTile, count - i); ++lane) {
      codes[(i + lane) * stride] = lanes[lane];
    }
  }
  return scale;
}

enum Half { kKeys, kValues };

template <class Element>
class CacheView {
 public:
  explicit CacheView(const KVStorage& cache)
      : tiles_(static_cast<Element*>(cache.tiles)),
        heads_(cache.heads),
        size_(cache.head_size),
        width_(cache.padded_head_size()),
        tile_size_(cache.tile_bytes() / sizeof(Element)) {}

  // A key has its dimensions 16 elements apart.
  Element* key(int kv_slot, int head) const { return tile(kv_slot, head) + kv_slot % kTile; }
  Element* value(int kv_slot, int head) const {
    return tile(kv_slot, head) + (kTile + kv_slot % kTile) * width_;
  }
  BFloat16* scale(int kv_slot, int head, Half half) const {
    auto* scales = reinterpret_cast<BFloat16*>(tile(kv_slot, head) + 2 * kTile * width_);
    return scales + half * kTile + kv_slot % kTile;
  }

  void write(int kv_slot, int head, const float* new_key, const float* new_value) const {
    Element *stored_key = key(kv_slot, head), *stored_value = value(kv_slot, head);
    if constexpr (kScaled<Element>) {
      *scale(kv_slot, head, kKeys) = round_to_int8(new_key, size_, stored_key, kTile);
      *scale(kv_slot, head, kValues) = round_to_int8(new_value, size_, stored_value, 1);
    } else {
      const int size = size_;
      for (int i = 0; i < size; ++i) stored_key[i * kTile] = Element(new_key[i]);
      for (int i = 0; i < size; ++i) stored_value[i] = Element(new_value[i]);
    }
  }

 private:
  Element* tile(int kv_slot, int head) const {
    return tiles_ + (size_t(kv_slot / kTile) * heads_ + head) * tile_size_;
  }

  Element* tiles_;
  int heads_, size_, width_, tile_size_;
};

}  // namespace outrider::OUTRIDER_ISA
