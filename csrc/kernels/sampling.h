// Keyed sampling, as ops/reference/sampling.py defines it, in linear time and with no sort.
#pragma once

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

inline float largest(const float* x, int width) {
  Floats peaks = -kInfinity;
  for (int i = 0; i < width; i += kTile) peaks = max(load(x + i, width - i, -kInfinity), peaks);
  return largest(peaks);
}

inline int argmax(const float* x, int width) {
  const float peak = largest(x, width);
  int i = 0;
  while (i + kTile <= width && largest(load(x + i)) < peak) i += kTile;
  return (std::find(x + i, x + width, peak) - x) % width;  // token 0 if all are NaN
}

inline double keyed_uniform(uint64_t key, int token) {
  uint64_t x = key + uint64_t(token) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return (int32_t(x >> 41) + 0.5) * 0x1p-23;
}

// The tokens still in the running, each with its probability relative to the likeliest.
class Candidates {
 public:
  Candidates(const float* logits, int vocabulary, float temperature, Worker& worker)
      : count_(vocabulary) {
    const size_t padded = round_up(vocabulary + 1, kTile);
    weights_ = static_cast<float*>(worker.own_scratch(padded * (sizeof(float) + sizeof(int))));
    tokens_ = reinterpret_cast<int*>(weights_ + padded);
    const float peak = largest(logits, vocabulary);
    for (int i = 0; i < vocabulary; i += kTile) {
      store(weights_ + i, exp((load(logits + i, vocabulary - i, -kInfinity) - peak) / temperature));
    }
    for (int token = 0; token < vocabulary; ++token) tokens_[token] = token;
  }

  void keep_at_least(float floor) {
    int kept = 0;
    for (int i = 0; i < count_; ++i) {
      const float weight = weights_[i];
      weights_[kept] = weight, tokens_[kept] = tokens_[i];
      kept += weight >= floor;
    }
    count_ = kept;
    std::fill(weights_ + kept, weights_ + round_up(kept, kTile), 0.0f);
  }

  void keep_top_k(int k) {
    if (k < count_) keep_enough(k, [](Floats) { return Floats(1); });
  }

  void keep_top_p(float p) {
    const auto weight = [](Floats weights) { return weights; };
    const float mass = total(0, weight);
    // All the tokens below this floor together weigh under half of what is to be dropped.
    keep_at_least((1 - p) * mass / (2 * count_));
    keep_enough(p * mass, weight);
  }

  // The argmax of log(weight) + Gumbel noise, which is that of weight / -log(uniform).
  int draw(uint64_t key) const {
    int winner = 0;
    double best = 0;
    for (int i = 0; i < count_; ++i) {
      const double uniform = keyed_uniform(key, tokens_[i]);
      if (weights_[i] <= best * (1 - uniform)) continue;  // -log(u) >= 1 - u, so it cannot win
      const double score = weights_[i] / -std::log(uniform);
      if (score > best) best = score, winner = tokens_[i];
    }
    return winner;
  }

 private:
  template <class Measure>
  float total(float floor, Measure measure) const {
    Floats totals = 0;
    for (int i = 0; i < count_; i += kTile) {
      const Floats weights = load(weights_ + i);
      totals = totals + where_at_least(weights, floor, measure(weights));
    }
    return sum(totals);
  }

  // Keeps the weights from the highest floor at which they measure `enough`. Positive floats are
  // ordered like their bits, so the floor is found one bit at a time.
  template <class Measure>
  void keep_enough(float enough, Measure measure) {
    uint32_t floor = 0;
    for (uint32_t bit = 1 << 29; bit != 0; bit >>= 1) {
      const auto higher = std::bit_cast<float>(floor | bit);
      if (higher <= 1 && total(higher, measure) >= enough) floor |= bit;
    }
    keep_at_least(std::bit_cast<float>(floor));
  }

  float* weights_;
  int* tokens_;
  int count_;
};

inline int sample(const float* logits, int vocabulary, const Draw& draw, Worker& worker) {
  if (draw.temperature == 0) return argmax(logits, vocabulary);
  Candidates candidates(logits, vocabulary, draw.temperature, worker);
  if (draw.min_p > 0) candidates.keep_at_least(draw.min_p);
  if (draw.top_k > 0) candidates.keep_top_k(draw.top_k);
  if (draw.top_p < 1) candidates.keep_top_p(draw.top_p);
  return candidates.draw(draw.key);
}

inline void execute(const Sample& op, Worker& worker) {
  worker.deal(op.rows, [&](size_t row) {
    op.tokens[row] = sample(op.logits + row * op.vocabulary, op.vocabulary, op.draws[row], worker);
  });
}

inline void execute(const LogSumExp& op, Worker& worker) {
  worker.split(op.rows, [&](size_t row) {
    const float* x = op.x + row * op.width;
    const float peak = largest(x, op.width);
    Floats masses = 0;
    for (int i = 0; i < op.width; i += kTile) {
      masses = masses + exp(load(x + i, op.width - i, -kInfinity) - peak);
    }
    op.out[row] = peak + std::log(double(sum(masses)));
  });
}

}  // namespace outrider::OUTRIDER_ISA
