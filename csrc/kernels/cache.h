// Addresses inside the key and value cache, whose layout ops.h gives.
#pragma once

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

template <class Element>
class CacheView {
 public:
  explicit CacheView(const Cache& cache)
      : tiles_(static_cast<Element*>(cache.tiles)),
        heads_(cache.heads),
        width_(cache.padded_head_size()) {}

  // A slot's key has its dimensions 16 elements apart.
  Element* key(int slot, int head) const { return tile(slot, head) + slot % kTile; }
  Element* value(int slot, int head) const {
    return tile(slot, head) + (kTile + slot % kTile) * width_;
  }

 private:
  Element* tile(int slot, int head) const {
    return tiles_ + (size_t(slot / kTile) * heads_ + head) * 2 * kTile * width_;
  }

  Element* tiles_;
  int heads_, width_;
};

}  // namespace outrider::OUTRIDER_ISA
