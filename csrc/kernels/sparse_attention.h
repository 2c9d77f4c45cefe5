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

// Where each row that a token attends to is, in the order in which they are added up.
class RowList {
 public:
  struct Place {
    const RowStorage* cache;
    size_t row;
  };

  RowList(const AttendRows& op, size_t row) {
    const Token token(op.layout, row);
    const auto add = [&](const RowStorage& cache, int index) {
      if (cache.shard.holds(index)) places_.push_back({&cache, token.find(cache, index)});
    };
    if (op.recent.rows != nullptr) {
      const Softmax& softmax = op.softmax;
      const int origin = token.position() - (softmax.anchored ? token.rows_before() : 0);
      const int last = token.position() + (softmax.whole_span ? token.rows_after() : 0);
      for (int at = std::max(0, origin - (softmax.window - 1)); at <= last; ++at)
        add(op.recent, at);
    }
    if (op.selected != nullptr) {
      const float* selected = op.selected + row * op.selected_count;
      for (int i = 0; i < op.selected_count && selected[i] >= 0; ++i) add(op.entries, selected[i]);
    } else if (op.entries.rows != nullptr) {
      for (int entry = 0; entry < token.visible(op.entries); ++entry) add(op.entries, entry);
    }
  }

  int size() const { return places_.size(); }
  const Place& operator[](int index) const { return places_[index]; }

 private:
  std::vector<Place> places_;
};

// A running softmax for 16 heads of one token.
class RowAttention {
 public:
  RowAttention(const AttendRows& op, Worker& worker) : op_(op), stride_(round_up(op.width, kTile)) {
    const size_t floats = kTile * (op.width + op.value_width) + kRowsAtOnce * stride_;
    queries_ = static_cast<float*>(worker.own_scratch(floats * sizeof(float)));
    sums_ = queries_ + kTile * op.width, rows_ = sums_ + kTile * op.value_width;
  }

  void take_heads(size_t row, int tile) {
    first_head_ = tile * kTile, first_ = row * op_.heads + first_head_;
    heads_ = std::min(kTile, op_.heads - first_head_);
  }

  // Of the listed rows from `begin` up to `end`.
  void score(const RowList& list, int begin, int end, Floats* scores) {
    take_queries();
    for (; begin < end; begin += kRowsAtOnce) {
      dot_rows(rows_, read(list, begin, 0, op_.width), op_.width, queries_, scores + begin);
    }
  }

  // The columns of the result from `begin` up to `end`. Without `scores`, it works them out.
  void attend(const RowList& list, int begin, int end, const Floats* scores) {
    if (!scores) take_queries();
    std::fill(sums_ + begin * kTile, sums_ + end * kTile, 0.0f);
    // A sink is a logit with no value.
    peak_ = op_.softmax.sinks ? load(op_.softmax.sinks + first_head_, heads_) : Floats(-kInfinity);
    mass_ = op_.softmax.sinks ? 1 : 0;
    for (int at = 0; at < list.size(); at += kRowsAtOnce) {
      Floats weights[kRowsAtOnce];
      const int count = read(list, at, begin, scores ? end : op_.width);
      if (scores)
        std::copy_n(scores + at, count, weights);
      else
        dot_rows(rows_, count, op_.width, queries_, weights);
      absorb(weights, count, begin, end);
    }
    if (op_.log_sum_exp != nullptr && begin == 0) write_log_sum_exp();
    const Floats mass = max(1, mass_);  // the peak alone weighs 1, but a shard may have no rows
    for (int i = begin; i < end; ++i) store(sums_ + i * kTile, load(sums_ + i * kTile) / mass);
    for (int head = 0; head < heads_; ++head) {
      float* out = op_.out + (first_ + head) * op_.value_width;
      for (int i = begin; i < end; ++i) out[i] = sums_[i * kTile + head];
    }
  }

 private:
  void take_queries() {
    transpose_heads(op_.queries + first_ * op_.width, heads_, op_.width, op_.softmax.scale,
                    queries_);
  }

  // Some columns of the next rows. Returns how many rows that is.
  int read(const RowList& list, int at, int begin, int end) {
    const int count = std::min(kRowsAtOnce, list.size() - at);
    for (int i = 0; i < count; ++i) {
      read_row(*list[at + i].cache, list[at + i].row, rows_ + i * stride_, begin, end);
    }
    return count;
  }

  void write_log_sum_exp() const {
    for (int head = 0; head < heads_; ++head) {
      op_.log_sum_exp[first_ + head] = at(peak_, head) + std::log(at(mass_, head));
    }
  }

  __attribute__((flatten)) void absorb(Floats* weights, int count, int begin, int end) {
    Floats peak = peak_;
    for (int i = 0; i < count; ++i) peak = max(peak, weights[i]);
    const Floats fade = exp(peak_ - peak);
    peak_ = peak, mass_ = mass_ * fade;
    for (int i = 0; i < count; ++i) mass_ = mass_ + (weights[i] = exp(weights[i] - peak));
    const auto add_columns = [&]<int Rows>(int dimension) {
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
    };
    for_row_tiles<kFloatRows>(end, add_columns, begin);
  }

  const AttendRows& op_;
  const int stride_;
  int first_head_, heads_;
  size_t first_;  // among the heads of all tokens
  float *queries_, *sums_, *rows_;
  Floats peak_, mass_;
};

// For a few tokens on many threads. They divide the rows to score them, and then the columns to add
// them up, so every sum keeps its order.
inline void attend_in_pieces(const AttendRows& op, Worker& worker, RowAttention& attention) {
  const int tiles = ceil_div(op.heads, kTile), whole = *op.layout.rows * tiles;
  std::vector<RowList> lists;
  size_t most = 0;
  for (int row = 0; row < *op.layout.rows; ++row) {
    most = std::max<size_t>(most, lists.emplace_back(op, row).size());
  }
  auto* scores = static_cast<Floats*>(worker.shared_scratch(sizeof(Floats) * (whole * most + 1)));
  const int pieces = worker.team_size() / whole;
  const auto divide = [&](int unit, auto size_of, auto body) {
    worker.split(whole * pieces, [&](int item) {
      const int row = item / pieces / tiles, size = size_of(lists[row]);
      const int each = round_up(ceil_div(size, pieces), unit), begin = item % pieces * each;
      if (begin >= size) return;
      attention.take_heads(row, item / pieces % tiles);
      (attention.*body)(lists[row], begin, std::min(size, begin + each),
                        scores + item / pieces * most);
    });
  };
  divide(kRowsAtOnce, [](const RowList& list) { return list.size(); }, &RowAttention::score);
  divide(kScaleGroup, [&](const RowList&) { return op.value_width; }, &RowAttention::attend);
}

inline void execute(const AttendRows& op, Worker& worker) {
  RowAttention attention(op, worker);
  const int tiles = ceil_div(op.heads, kTile), whole = *op.layout.rows * tiles;
  if (whole > 0 && 2 * whole <= worker.team_size()) return attend_in_pieces(op, worker, attention);
  worker.deal(whole, [&](int item) {
    attention.take_heads(item / tiles, item % tiles);
    attention.attend(RowList(op, item / tiles), 0, op.value_width, nullptr);
  });
}

}  // namespace outrider::OUTRIDER_ISA
