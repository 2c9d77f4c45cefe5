// Caches of rows that all heads share, paged or in rings, and the ops that write them.
#pragma once

#include "heads.h"

namespace outrider::OUTRIDER_ISA {

// One token of a step, and the cache rows that it can see.
class Token {
 public:
  Token(const Layout& layout, int row) : layout_(layout), row_(row) {
    const int32_t* ends = layout.span_starts + 1;
    span_ = std::upper_bound(ends, ends + *layout.spans, row) - ends;
  }

  int span() const { return span_; }
  int position() const { return layout_.positions[row_]; }
  int rows_before() const { return row_ - layout_.span_starts[span_]; }
  int rows_after() const { return layout_.span_starts[span_ + 1] - row_ - 1; }
  int visible(const RowStorage& paged) const { return (position() + 1) / paged.ratio; }

  // Row `index` of the request: a position in a ring, an entry in a paged cache. A span reads its
  // own ring rows from the fresh area, as it may be longer than the ring. If the cache is a shard,
  // the row must be one that it holds.
  size_t find(const RowStorage& cache, int index) const {
    if (cache.ring) {
      const int row = row_ - (position() - index);
      return row >= layout_.span_starts[span_] ? cache.fresh + row : in_ring(cache, index);
    }
    const int completed_by = (index + 1) * cache.ratio - 1, size = layout_.block_size;
    const int block = layout_.block_tables[slot() * layout_.table_width + completed_by / size];
    const int within = completed_by % size / cache.ratio;
    return cache.shard.before(block * ceil_div(size, cache.ratio) + within);
  }

  size_t in_ring(const RowStorage& cache, int at) const {
    return slot() * cache.ring + at % cache.ring;
  }

 private:
  size_t slot() const { return layout_.slots[span_]; }

  const Layout& layout_;
  int row_, span_;
};

template <class Element>
Element* row_at(const RowStorage& cache, size_t row) {
  return static_cast<Element*>(cache.rows) + row * round_up(cache.width, kTile);
}

inline BFloat16* scales_at(const RowStorage& cache, size_t row) {
  return static_cast<BFloat16*>(cache.scales) + row * cache.groups();
}

// The columns from `first`, a multiple of `kScaleGroup`, up to `end`, each to its place in `out`.
// That needs room for them rounded up to whole tiles.
inline void read_row(const RowStorage& cache, size_t row, float* out, int first, int end) {
  with_cache_element(cache.format, [&]<class Element>() {
    const Element* stored = row_at<Element>(cache, row);
    if constexpr (kScaled<Element>) {
      const BFloat16* scales = scales_at(cache, row) + first / kScaleGroup;
      for (int start = first; start < end; start += kScaleGroup) {
        const Floats scale = float(*scales++);
        OUTRIDER_UNROLL
        for (int i = start; i < start + kScaleGroup; i += kTile) {
          if (i < end) store(out + i, load(stored + i) * scale);
        }
      }
    } else {
      for (int i = first; i < end; i += kTile) store(out + i, load(stored + i));
    }
  });
}

inline void read_row(const RowStorage& cache, size_t row, float* out) {
  read_row(cache, row, out, 0, cache.width);
}

inline void write_row(const RowStorage& cache, size_t row, const float* x) {
  with_cache_element(cache.format, [&]<class Element>() {
    Element* stored = row_at<Element>(cache, row);
    if constexpr (kScaled<Element>) {
      BFloat16* scales = scales_at(cache, row);
      for (int i = 0; i < cache.width; i += kScaleGroup) {
        *scales++ = round_to_int8(x + i, std::min(kScaleGroup, cache.width - i), stored + i, 1);
      }
    } else {
      for (int i = 0; i < cache.width; ++i) stored[i] = Element(x[i]);
    }
  });
}

inline void execute(const StoreRows& op, Worker& worker) {
  worker.split(*op.layout.rows, [&](int row) {
    const Token token(op.layout, row);
    if (!op.cache.shard.holds(token.position())) return;
    write_row(op.cache, token.find(op.cache, token.position()),
              op.x + size_t(row) * op.cache.width);
  });
}

inline void execute(const KeepRows& op, Worker& worker) {
  worker.split(*op.layout.rows, [&](int row) {
    const Token token(op.layout, row);
    if (token.rows_after() >= op.cache.ring) return;
    const size_t from = op.cache.fresh + row, to = token.in_ring(op.cache, token.position());
    if (op.x != nullptr) return write_row(op.cache, to, op.x + size_t(row) * op.cache.width);
    with_cache_element(op.cache.format, [&]<class Element>() {
      std::copy_n(row_at<Element>(op.cache, from), op.cache.width, row_at<Element>(op.cache, to));
      if constexpr (kScaled<Element>) {
        std::copy_n(scales_at(op.cache, from), op.cache.groups(), scales_at(op.cache, to));
      }
    });
  });
}

// A state row is [values | logits]. When those are twice an entry's width, groups overlap: the
// first half of each serves the next group's entry, and the second half its own.
inline void pool(const Compress& op, const Token& token, float* pooled) {
  const int ratio = op.entries.ratio, width = op.entries.width, half = op.states.width / 2;
  const int end = token.position() + 1, begin = std::max(0, end - ratio * (half / width));
  for (int i = 0; i < width; i += kTile) {
    const int left = width - i;
    const auto for_each_token = [&](auto body) {
      for (int position = begin; position < end; ++position) {
        const int column = i + (position >= end - ratio ? half - width : 0);
        const float* state = row_at<float>(op.states, token.find(op.states, position)) + column;
        const float* bias = op.position_bias + position % ratio * half + column;
        body(load(state, left), load(state + half, left) + load(bias, left));
      }
    };
    Floats peak = -kInfinity, mass = 0, total = 0;
    for_each_token([&](Floats, Floats logits) { peak = max(peak, logits); });
    for_each_token([&](Floats values, Floats logits) {
      const Floats weights = exp(logits - peak);
      mass = mass + weights, total = fma(weights, values, total);
    });
    store(pooled + i, total / mass, left);
  }
}

inline void execute(const Compress& op, Worker& worker) {
  const int ratio = op.entries.ratio, width = op.entries.width;
  auto* pooled = static_cast<float*>(worker.own_scratch(2 * width * sizeof(float)));
  worker.split(*op.layout.rows, [&](int row) {
    const Token token(op.layout, row);
    const int index = token.position() / ratio;
    if ((token.position() + 1) % ratio != 0 || !op.entries.shard.holds(index)) return;
    pool(op, token, pooled);
    float* entry = pooled + width;
    normalize(pooled, width, op.norm, entry, width);
    if (op.rotation.table != nullptr) rotate(op.rotation, token.position() + 1 - ratio, entry);
    write_row(op.entries, token.find(op.entries, index), entry);
  });
}

}  // namespace outrider::OUTRIDER_ISA
