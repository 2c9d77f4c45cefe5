// The indexer, and attention over rows that all heads share.
//
// Lanes run along heads and each cache row is broadcast, so the rows may be scattered anywhere at
// no cost. Each token works through its own list of rows, so other tokens cannot change its bits.
#pragma once

#include <numeric>
#include <utility>

#include "row_cache.h"

namespace outrider::OUTRIDER_ISA {

// Rows widened at a time: a multiple of most tile heights.
constexpr int kRowsAtOnce = 24;

// Up to 16 heads as [dimension][head].
inline void transpose_heads(const float* heads, int count, int width, float scale, float* out) {
  if (count < kTile) std::fill_n(out, width * kTile, 0.0f);
  for (int head = 0; head < std::min(count, kTile); ++head) {
    for (int i = 0; i < width; ++i) out[i * kTile + head] = heads[head * width + i] * scale;
  }
}

// Each of `count` rows against 16 heads.
__attribute__((flatten)) inline void dot_rows(const float* rows, int count, int width,
                                              const float* heads, Floats* dots) {
  const int stride = round_up(width, kTile);
  for_row_tiles<kFloatRows>(count, [&]<int Rows>(int row) {
    Floats sums[1][Rows] = {};
    multiply_add(sums, rows + row * stride, stride, {heads}, kTile, width, {heads});
    std::copy_n(sums[0], Rows, dots + row);
  });
}

class Indexer {
  static constexpr int kRowsPerItem = 16 * kRowsAtOnce;

 public:
  Indexer(const SelectTop& op, Worker& worker) : op_(op), worker_(worker), width_(op.keys.width) {
    for (int row = 0; row < *op.layout.rows; ++row) {
      most_ = std::max(most_, entries(row));
    }
    const size_t query_floats = round_up(op.heads, kTile) * width_;
    const size_t key_floats = kRowsAtOnce * round_up(width_, kTile);
    const size_t floats = query_floats + key_floats + 2 * most_;
    queries_ = static_cast<float*>(worker.own_scratch(floats * sizeof(float)));
    keys_ = queries_ + query_floats, scores_ = keys_ + key_floats, sorted_ = scores_ + most_;
  }

  void run() {
    const int rows = *op_.layout.rows;
    if (rows >= 4 * worker_.team_size()) {
      return worker_.deal(rows, [&](int row) {
        score(row, 0, most_, scores_);
        select(row, scores_);
      });
    }
    auto* shared = static_cast<float*>(worker_.shared_scratch(sizeof(float) * rows * most_));
    const int each = ceil_div(kRowsPerItem, std::max(op_.block, 1)), items = ceil_div(most_, each);
    worker_.split(rows * items, [&](int item) {
      const int row = item / items, from = item % items * each;
      score(row, from, from + each, shared + size_t(row) * most_);
    });
    worker_.split(rows, [&](int row) { select(row, shared + size_t(row) * most_); });
  }

 private:
  int entries(size_t row) const {
    const int position = op_.layout.positions[row];
    return op_.block ? position / op_.block : (position + 1) / op_.keys.ratio;
  }

  void score_blocks(size_t row, int from, int to, float* scores) {
    const Token token(op_.layout, row);
    const float* query = op_.queries + row * width_;
    std::fill(scores + from, scores + std::max(from, to), -kInfinity);
    for (int position = from * op_.block; position < to * op_.block; ++position) {
      read_row(op_.keys, token.find(op_.keys, position), keys_);
      Floats products = 0;
      for (int i = 0; i < width_; i += kTile) {
        products = fma(load(query + i, width_ - i), load(keys_ + i, width_ - i), products);
      }
      float& best = scores[position / op_.block];
      best = std::fmax(best, sum(products));
    }
  }

  void score(size_t row, int from, int to, float* scores) {
    if (entries(row) <= op_.count) return;  // all are taken
    to = std::min(to, entries(row));
    if (op_.block) return score_blocks(row, from, to, scores);
    const Token token(op_.layout, row);
    for (int head = 0; head < op_.heads; head += kTile) {
      const float* source = op_.queries + (row * op_.heads + head) * width_;
      transpose_heads(source, op_.heads - head, width_, 1, queries_ + head * width_);
    }
    for (int start = from; start < to; start += kRowsAtOnce) {
      const int count = std::min(kRowsAtOnce, to - start);
      for (int i = 0; i < count; ++i) {
        read_row(op_.keys, token.find(op_.keys, start + i), keys_ + i * round_up(width_, kTile));
      }
      Floats dots[kRowsAtOnce], totals[kRowsAtOnce] = {};
      for (int head = 0; head < op_.heads; head += kTile) {
        const Floats weights =
            op_.weights ? load(op_.weights + row * op_.heads + head, op_.heads - head) : Floats(1);
        dot_rows(keys_, count, width_, queries_ + head * width_, dots);
        for (int i = 0; i < count; ++i) totals[i] = fma(max(dots[i], 0), weights, totals[i]);
      }
      for (int i = 0; i < count; ++i) scores[start + i] = std::fmax(sum(totals[i]), -kInfinity);
    }
  }

  // In ascending order, with ties at the cut going to the earlier entries.
  void select(size_t row, const float* scores) {
    const int visible = entries(row);
    float* out = op_.out + row * op_.count;
    if (visible <= op_.count) {
      for (int i = 0; i < op_.count; ++i) out[i] = i < visible ? i : -1;
      return;
    }
    std::copy_n(scores, visible, sorted_);
    std::nth_element(sorted_, sorted_ + op_.count - 1, sorted_ + visible,
                     [](float a, float b) { return a > b; });
    const float cut = sorted_[op_.count - 1];
    int ties = std::count(sorted_, sorted_ + op_.count, cut);
    for (int i = 0; i < visible; ++i) {
      if (scores[i] > cut || (scores[i] == cut && ties-- > 0)) *out++ = i;
    }
  }

  const SelectTop& op_;
  Worker& worker_;
  const int width_;
  int most_ = 0;
  float *queries_, *keys_, *scores_, *sorted_;
};

inline void execute(const SelectTop& op, Worker& worker) { Indexer(op, worker).run(); }

inline void execute(const Ungroup& op, Worker& worker) {
  const int width = (op.count + 1) * op.ratio - !op.own_apart;
  worker.split(*op.rows, [&](size_t row) {
    const int end = op.positions[row] + 1, entries = (end - op.own_apart) / op.ratio;
    float *out = op.out + row * width, *stop = out + width;
    for (int i = 0; i < std::min(op.count, entries); ++i, out += op.ratio) {
      std::iota(out, out + op.ratio, op.selected[row * op.count + i] * op.ratio);
    }
    for (int token = entries * op.ratio; token < end; ++token) *out++ = token;
    std::fill(out, stop, -1.0f);
  });
}

// A running softmax for 16 heads of one token.
class RowAttention {
 public:
  RowAttention(const AttendRows& op, Worker& worker) : op_(op), stride_(round_up(op.width, kTile)) {
    const size_t floats = kTile * (op.width + op.value_width) + kRowsAtOnce * stride_;
    queries_ = static_cast<float*>(worker.own_scratch(floats * sizeof(float)));
    sums_ = queries_ + kTile * op.width, rows_ = sums_ + kTile * op.value_width;
  }

  void attend(size_t row, int first_head) {
    const int heads = std::min(kTile, op_.heads - first_head);
    const size_t first = row * op_.heads + first_head;
    transpose_heads(op_.queries + first * op_.width, heads, op_.width, op_.softmax.scale, queries_);
    std::fill_n(sums_, kTile * op_.value_width, 0.0f);
    // A sink is a logit with no value.
    peak_ = op_.softmax.sinks ? load(op_.softmax.sinks + first_head, heads) : Floats(-kInfinity);
    mass_ = op_.softmax.sinks ? 1 : 0;
    add_rows(Token(op_.layout, row),
             op_.selected ? op_.selected + row * op_.selected_count : nullptr);
    if (op_.log_sum_exp != nullptr) write_log_sum_exp(op_.log_sum_exp + first, heads);
    const Floats mass = max(1, mass_);  // the peak alone weighs 1, but a shard may have no rows
    for (int i = 0; i < op_.value_width; ++i)
      store(sums_ + i * kTile, load(sums_ + i * kTile) / mass);
    for (int head = 0; head < heads; ++head) {
      float* out = op_.out + (first + head) * op_.value_width;
      for (int i = 0; i < op_.value_width; ++i) out[i] = sums_[i * kTile + head];
    }
  }

 private:
  void write_log_sum_exp(float* out, int heads) const {
    float peaks[kTile], masses[kTile];
    store(peaks, peak_), store(masses, mass_);
    for (int head = 0; head < heads; ++head) out[head] = peaks[head] + std::log(masses[head]);
  }

  void add_rows(const Token& token, const float* selected) {
    int waiting = 0;
    const auto add = [&](const RowStorage& cache, int index) {
      if (!cache.shard.holds(index)) return;
      read_row(cache, token.find(cache, index), rows_ + waiting * stride_);
      if (++waiting == kRowsAtOnce) absorb(std::exchange(waiting, 0));
    };
    if (op_.recent.rows != nullptr) {
      const Softmax& softmax = op_.softmax;
      const int origin = token.position() - (softmax.anchored ? token.rows_before() : 0);
      const int last = token.position() + (softmax.whole_span ? token.rows_after() : 0);
      for (int at = std::max(0, origin - (softmax.window - 1)); at <= last; ++at)
        add(op_.recent, at);
    }
    if (selected != nullptr) {
      for (int i = 0; i < op_.selected_count && selected[i] >= 0; ++i)
        add(op_.entries, selected[i]);
    } else if (op_.entries.rows != nullptr) {
      for (int entry = 0; entry < token.visible(op_.entries); ++entry) add(op_.entries, entry);
    }
    if (waiting > 0) absorb(waiting);
  }

  __attribute__((flatten)) void absorb(int count) {
    Floats weights[kRowsAtOnce], peak = peak_;
    dot_rows(rows_, count, op_.width, queries_, weights);
    for (int i = 0; i < count; ++i) peak = max(peak, weights[i]);
    const Floats fade = exp(peak_ - peak);
    peak_ = peak, mass_ = mass_ * fade;
    for (int i = 0; i < count; ++i) mass_ = mass_ + (weights[i] = exp(weights[i] - peak));
    for_row_tiles<kFloatRows>(op_.value_width, [&]<int Rows>(int dimension) {
      float* stored = sums_ + dimension * kTile;
      Floats sums[Rows];
      OUTRIDER_UNROLL
      for (int i = 0; i < Rows; ++i) sums[i] = load(stored + i * kTile) * fade;
      for (int row = 0; row < count; ++row) {
        const float* values = rows_ + row * stride_ + dimension;
        OUTRIDER_UNROLL
        for (int i = 0; i < Rows; ++i) sums[i] = fma(values[i], weights[row], sums[i]);
      }
      OUTRIDER_UNROLL
      for (int i = 0; i < Rows; ++i) store(stored + i * kTile, sums[i]);
    });
  }

  const AttendRows& op_;
  const int stride_;
  float *queries_, *sums_, *rows_;
  Floats peak_, mass_;
};

inline void execute(const AttendRows& op, Worker& worker) {
  RowAttention attention(op, worker);
  const int tiles = ceil_div(op.heads, kTile);
  worker.deal(*op.layout.rows * tiles,
              [&](int item) { attention.attend(item / tiles, item % tiles * kTile); });
}

}  // namespace outrider::OUTRIDER_ISA
