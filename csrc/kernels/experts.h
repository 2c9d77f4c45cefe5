// Mixtures of experts: choosing them, multiplying by them, and adding up their outputs.
#pragma once

#include <numeric>
#include <utility>

#include "linear.h"

namespace outrider::OUTRIDER_ISA {

// Puts the indices of the `count` largest scores first, in order. Ties go to the lower index.
inline void rank(const float* scores, int size, int count, int* order) {
  std::iota(order, order + size, 0);
  const auto key = [&](int i) { return std::isnan(scores[i]) ? -kInfinity : scores[i]; };
  std::partial_sort(order, order + count, order + size,
                    [&](int a, int b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
}

inline void score_experts(const Route& op, const float* logits, float* scores) {
  if (op.scoring == Scoring::softmax) {
    const float peak = *std::max_element(logits, logits + op.experts);
    float mass = 0;
    for (int i = 0; i < op.experts; ++i) mass += scores[i] = first(exp(Floats(logits[i] - peak)));
    for (int i = 0; i < op.experts; ++i) scores[i] /= mass;
    return;
  }
  for (int i = 0; i < op.experts; ++i) {
    const double x = logits[i];
    scores[i] = op.scoring == Scoring::sigmoid
                    ? first(sigmoid(logits[i]))
                    : std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::fabs(x))));
  }
}

// Takes the experts outside the best groups out of the running.
inline void drop_groups(const Route& op, float* biased, float* group_scores, int* order) {
  const int size = op.experts / op.groups;
  for (int group = 0; group < op.groups; ++group) {
    rank(biased + group * size, size, op.ranked_by, order);
    group_scores[group] = 0;
    for (int i = 0; i < op.ranked_by; ++i) group_scores[group] += biased[group * size + order[i]];
  }
  rank(group_scores, op.groups, op.groups_kept, order);
  for (int i = op.groups_kept; i < op.groups; ++i) {
    std::fill_n(biased + order[i] * size, size, -kInfinity);
  }
}

inline void execute(const Route& op, Worker& worker) {
  auto* scores = static_cast<float*>(worker.own_scratch(4 * op.experts * sizeof(float)));
  float *biased = scores + op.experts, *group_scores = biased + op.experts;
  auto* order = reinterpret_cast<int*>(group_scores + op.experts);
  worker.split(*op.rows, [&](size_t row) {
    score_experts(op, op.logits + row * op.experts, scores);
    if (op.table != nullptr) {
      std::copy_n(op.table + size_t(op.tokens[row]) * op.chosen, op.chosen, order);
    } else {
      for (int i = 0; i < op.experts; ++i) biased[i] = scores[i] + (op.bias ? op.bias[i] : 0);
      if (op.groups > 1) drop_groups(op, biased, group_scores, order);
      rank(biased, op.experts, op.chosen, order);
    }
    float mass = 1e-20f;
    for (int choice = 0; choice < op.chosen; ++choice) mass += scores[order[choice]];
    for (int choice = 0; choice < op.chosen; ++choice) {
      op.choices[row * op.chosen + choice] = order[choice];
      const float weight = scores[order[choice]] / (op.normalize ? mass : 1) * op.scale;
      op.weights[row * op.chosen + choice] = op.gains ? weight * op.gains[order[choice]] : weight;
    }
  });
}

// Sorts (row, choice) pairs by matrix, so that each matrix in use is read once for all its rows.
template <class Format>
class RoutedProduct {
  using Input = typename Format::Input;

  struct Band {
    const Matrix* matrix;
    int first, height;  // in `pairs_`
  };

 public:
  explicit RoutedProduct(const RoutedLinear& op) : op_(op), shape_(op.stack->front()) {
    const int count = *op.rows * op.chosen;
    const int absent = op.stack->size();  // sorts after all the matrices that are there
    const auto matrix_of = [&](int pair) {
      if (!op.choices) return pair % op.chosen;
      const float index = op.choices[pair] - op.first;
      return index >= 0 && index < absent ? int(index) : absent;
    };
    std::vector<int> places(absent + 1);
    for (int pair = 0; pair < count; ++pair) ++places[matrix_of(pair)];
    for (int index = 0, start = 0; index < int(places.size()); ++index) {
      const int end = start + std::exchange(places[index], start);
      if (index == absent) present_ = start;
      for (; start < end && index < absent; start += bands_.back().height) {
        bands_.push_back({&(*op.stack)[index], start, std::min(kBand, end - start)});
      }
    }
    pairs_.resize(count);
    for (int pair = 0; pair < count; ++pair) pairs_[places[matrix_of(pair)]++] = pair;
  }

  void run(Worker& worker) const {
    const size_t groups = shape_.groups();
    auto* scratch = static_cast<float*>(worker.own_scratch(row_scratch_bytes(shape_)));
    auto* inputs =
        static_cast<Input*>(worker.shared_scratch(sizeof(Input) * pairs_.size() * groups));
    worker.split(bands_.size() + pairs_.size() - present_, [&](size_t index) {
      if (index >= bands_.size()) {
        const size_t pair = pairs_[present_ + index - bands_.size()];
        return void(std::fill_n(op_.out + pair * shape_.outputs, shape_.outputs, 0.0f));
      }
      const Band& band = bands_[index];
      for (int row = 0; row < band.height; ++row) {
        const size_t source = pairs_[band.first + row] / (op_.shared_input ? op_.chosen : 1);
        prepare_row<Format>(op_.x + source * shape_.inputs, {}, *band.matrix, scratch,
                            inputs + band.first * groups + row, band.height);
      }
    });
    // Node by node, as the workers are, so that each reads the panels in its own memory.
    const int panels = shape_.panels(), run = std::min(panels, shape_.node_panels);
    const int bands = bands_.size();
    worker.split(ceil_div(panels, run) * bands * run, [&](int item) {
      const Band& band = bands_[item / run % bands];
      const int panel = item / run / bands * run + item % run;
      if (panel >= panels) return;
      const auto out = [&](int row) {
        return op_.out + size_t(pairs_[band.first + row]) * shape_.outputs;
      };
      for (int row = 0; row < band.height; ++row) prefetch_results(shape_, panel, out(row));
      Totals totals;
      multiply_band<Format>(*band.matrix, panel, inputs + band.first * groups, band.height, totals,
                            0, groups);
      for (int row = 0; row < band.height; ++row) {
        finish_row(*band.matrix, panel, totals, row, 1, nullptr, out(row));
      }
    });
  }

 private:
  const RoutedLinear& op_;
  const Matrix& shape_;
  std::vector<int> pairs_;
  int present_ = 0;  // the pairs that have a matrix, which come first
  std::vector<Band> bands_;
};

inline void execute(const RoutedLinear& op, Worker& worker) {
  with_format(op.stack->front(), [&]<class Format>() { RoutedProduct<Format>(op).run(worker); });
}

inline void execute(const Combine& op, Worker& worker) {
  worker.split(*op.rows, [&](size_t row) {
    for (int i = 0; i < op.width; i += kTile) {
      const int left = op.width - i;
      Floats total = op.residual ? load(op.residual + row * op.width + i, left) : Floats(0);
      for (size_t pair = row * op.parts; pair < (row + 1) * op.parts; ++pair) {
        const float weight = op.weights ? op.weights[pair] : 1.0f / op.parts;
        total = fma(load(op.x + pair * op.width + i, left), weight, total);
      }
      store(op.out + row * op.width + i, total, left);
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
