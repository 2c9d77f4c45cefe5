// Short convolutions, and the recurrence of linear attention.
//
// The recurrence always runs token by token: the chunked form's bits would depend on where chunks
// begin. Lanes run along a head's values, whose columns of the state are independent.
#pragma once

#include <utility>

#include "elementwise.h"
#include "row_cache.h"

namespace outrider::OUTRIDER_ISA {

// One span's rows by position: its own, and earlier ones from the ring.
class SpanRows {
 public:
  SpanRows(const Layout& layout, const History& history, int span)
      : first_row(layout.span_starts[span]),
        start(layout.positions[first_row]),
        end(start + layout.span_starts[span + 1] - first_row),
        slot(layout.slots[span]),
        history_(history) {}

  const float* operator[](int position) const {
    const RowStorage& ring = history_.ring;
    if (position < start) return row_at<float>(ring, slot * ring.ring + position % ring.ring);
    return history_.x + row_of(position) * ring.width;
  }

  size_t row_of(int position) const { return first_row + position - start; }

  const int first_row, start, end;
  const size_t slot;

 private:
  const History& history_;
};

inline void convolve(const Convolution& convolution, const SpanRows& rows, int position, int first,
                     int count, float* out) {
  const auto [taps, bias, size, channels, dilation, function] = convolution;
  for (int i = 0; i < count; i += kTile) {
    store(out + i, bias ? load(bias + first + i, count - i) : Floats(0), count - i);
  }
  for (int tap = std::max(0, size - 1 - position / dilation); tap < size; ++tap) {
    const float* x = rows[position - (size - 1 - tap) * dilation] + first;
    const float* weights = taps + tap * channels + first;
    for (int i = 0, left = count; left > 0; i += kTile, left -= kTile) {
      store(out + i, fma(load(x + i, left), load(weights + i, left), load(out + i, left)), left);
    }
  }
  for (int i = 0; i < count; i += kTile) {
    store(out + i, activate(function, load(out + i, count - i)), count - i);
  }
}

inline void execute(const Convolve& op, Worker& worker) {
  const int channels = op.convolution.channels;
  worker.split(*op.layout.rows, [&](size_t row) {
    const Token token(op.layout, row);
    const SpanRows rows(op.layout, op.history, token.span());
    convolve(op.convolution, rows, token.position(), 0, channels, op.out + row * channels);
  });
}

// One head of one span at a time. A few tokens are prepared, and then pass over each strip of the
// state while that stays in L1.
class HeadRecurrence {
  static constexpr int kTokens = 12;

  struct Inputs {
    float *query, *key, *value;
    float *decay, *decayed_key;  // for each key channel
    float gain;                  // beta, or Mamba-2's step
  };

 public:
  HeadRecurrence(const Recur& op, Worker& worker)
      : op_(op), tiles_(ceil_div(op.value_size, kTile)), tile_size_(op.key_size * kTile) {
    const int keys = round_up(op.key_size, kTile), each = 4 * keys + tiles_ * kTile;
    const size_t floats = tiles_ * tile_size_ + kTokens * each;
    guessed_ = static_cast<float*>(worker.own_scratch(floats * sizeof(float)));
    float* next = guessed_ + tiles_ * tile_size_;
    std::fill_n(next, kTokens * each, 0.0f);  // the padding stays so
    for (Inputs& inputs : inputs_) {
      inputs = {next, next + keys, next + 4 * keys, next + 2 * keys, next + 3 * keys};
      next += each;
    }
  }

  void run(int span, int head) {
    const SpanRows rows(op_.layout, op_.history, span);
    head_ = head, settled_ = op_.settled[span];
    state_ = op_.states + (rows.slot * op_.heads + head) * tiles_ * tile_size_;
    if (op_.bases[span] == 0) std::fill_n(state_, tiles_ * tile_size_, 0.0f);
    for (int from = op_.bases[span]; from < rows.end; from += kTokens) {
      const int count = std::min(kTokens, rows.end - from);
      for (int i = 0; i < count; ++i) prepare(rows, from + i, inputs_[i]);
      for_row_tiles<kPanels>(tiles_, [&]<int Tiles>(int tile) {
        op_.skip ? advance<Tiles, false>(rows, from, count, tile)
                 : advance<Tiles, true>(rows, from, count, tile);
      });
    }
  }

 private:
  void prepare(const SpanRows& rows, int position, Inputs& inputs) const {
    const int size = op_.key_size, keys = op_.key_heads * size;
    const int key = (op_.first_head + head_) / op_.run % op_.key_heads * size;
    const int value = 2 * keys + head_ * op_.value_size;
    const auto take = [&](int first, int count, float* out) {
      convolve(op_.convolution, rows, position, first, count, out);
      if (position + kTokens >= rows.end) return;
      const float* later = rows[position + kTokens] + first;
      for (int i = 0; i < count; i += kTile) __builtin_prefetch(later + i, 0, 2);
    };
    take(key, size, inputs.query);
    take(keys + key, size, inputs.key);
    take(value, op_.value_size, inputs.value);
    const float* gates = rows[position] + op_.convolution.channels;
    inputs.gain = prepare_decay(gates, inputs.decay);
    if (op_.skip != nullptr) return;
    inputs.gain = first(sigmoid(gates[op_.heads * op_.decays + head_]));
    scale_to_length(inputs.query, 1 / std::sqrt(float(size)));
    scale_to_length(inputs.key, 1);
    for (int i = 0; i < size; i += kTile) {
      store(inputs.decayed_key + i, load(inputs.key + i) * load(inputs.decay + i));
    }
  }

  // Returns the step by which the head's rate was multiplied.
  float prepare_decay(const float* gates, float* out) const {
    const float rate = op_.rates[head_];
    Floats step = 0, decay = 0;
    for (int i = 0; i < op_.key_size; i += kTile) {
      if (i < op_.decays) {
        const int at = head_ * op_.decays + i, left = op_.decays - i;
        const Floats x = op_.decays == 1 ? Floats(gates[at] + op_.decay_bias[at])
                                         : load(gates + at, left) + load(op_.decay_bias + at, left);
        step = softplus(x);
        decay = exp(op_.floor ? sigmoid(x * rate) * op_.floor : step * -rate);
        decay = where_at_least(decay, 1e-20f, decay);  // subnormal products would be slow
      }
      store(out + i, decay);
    }
    return first(step);
  }

  void scale_to_length(float* x, float length) const {
    Floats squares = 0;
    for (int i = 0; i < op_.key_size; i += kTile) squares = fma(load(x + i), load(x + i), squares);
    const float factor = length / std::sqrt(sum(squares) + 1e-6f);
    for (int i = 0; i < op_.key_size; i += kTile) store(x + i, load(x + i) * factor);
  }

  // Where the state is once it has the tokens before `position`.
  float* state_at(int position, int tile) const {
    return (position <= settled_ ? state_ : guessed_) + tile * tile_size_;
  }

  // The pass that updates the state also recalls what it holds for the next token's key.
  template <int Tiles, bool Delta>
  __attribute__((flatten, noinline)) void advance(const SpanRows& rows, int from, int count,
                                                  int tile) const {
    const int size = op_.key_size, stride = tile_size_;
    Floats recalled[Tiles] = {};
    if constexpr (Delta) {
      const float *state = state_at(from, tile), *key = inputs_[0].decayed_key;
      for (int i = 0; i < size; ++i, state += kTile) {
        unrolled<Tiles>([&]<int T>() {
          __builtin_prefetch(state + (Tiles + T) * stride, 1, 2);
          recalled[T] = fma(load(state + T * stride), key[i], recalled[T]);
        });
      }
    }
    for (int token = 0, position = from; token < count; ++token, ++position) {
      const auto [query, key, value, decay, _, gain] = inputs_[token];
      const float* next_key = inputs_[std::min(token + 1, count - 1)].decayed_key;
      const float* before = state_at(position, tile);
      float* after = state_at(position + 1, tile);
      Floats updates[Tiles], outputs[Tiles];
      unrolled<Tiles>([&]<int T>() {
        const Floats values = load(value + (tile + T) * kTile);
        updates[T] = (values - std::exchange(recalled[T], 0)) * gain;
        outputs[T] = Delta ? Floats(0) : values * op_.skip[head_];
      });
      for (int i = 0; i < size; ++i, before += kTile, after += kTile) {
        const Floats q = query[i], k = key[i], fade = decay[i], next = next_key[i];
        unrolled<Tiles>([&]<int T>() {
          const Floats state = fma(updates[T], k, load(before + T * stride) * fade);
          store(after + T * stride, state);
          outputs[T] = fma(state, q, outputs[T]);
          if constexpr (Delta) recalled[T] = fma(state, next, recalled[T]);
        });
      }
      if (position < rows.start) continue;
      float* out = op_.out + (rows.row_of(position) * op_.heads + head_) * op_.value_size;
      unrolled<Tiles>([&]<int T>() {
        const int column = (tile + T) * kTile;
        store(out + column, outputs[T], op_.value_size - column);
      });
    }
  }

  const Recur& op_;
  const int tiles_, tile_size_;
  Inputs inputs_[kTokens];
  float* guessed_;  // the state beyond the settled position, which no later step needs
  float* state_;
  int head_, settled_;
};

inline void execute(const Recur& op, Worker& worker) {
  HeadRecurrence recurrence(op, worker);
  const int spans = *op.layout.spans;
  // By head first, so that a thread's range has its share of both prompts and decodes.
  worker.split(spans * op.heads, [&](int item) { recurrence.run(item % spans, item / spans); });
}

}  // namespace outrider::OUTRIDER_ISA
