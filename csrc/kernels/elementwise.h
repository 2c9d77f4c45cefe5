// Activation functions, and the ops that treat each element alone. They use no libm, whose results
// vary between systems.
#pragma once

#include "../simd/floats.h"

namespace outrider::OUTRIDER_ISA {

OUTRIDER_INLINE Floats sigmoid(Floats x) { return 1 / (exp(0 - x) + 1); }

// Near zero 1 - e^-2x cancels, so the Taylor series takes over.
OUTRIDER_INLINE Floats tanh(Floats x) {
  const Floats e = exp(x * -2);
  const Floats series = polynomial(x * x, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
  return where_at_least(abs(x), 0.25f, (1 - e) / (1 + e), x * series);
}

// The normal distribution's tail is from Abramowitz and Stegun 26.2.17, which is good to 7.5e-8.
OUTRIDER_INLINE Floats gelu(Floats x) {
  const Floats t = 1 / fma(abs(x), 0.2316419f, 1), density = exp(x * x * -0.5f) * 0.39894228f;
  const Floats ratio =
      t * polynomial(t, 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.31938153f);
  return x * where_at_least(x, 0, 1 - density * ratio, density * ratio);
}

// log(1 + e^x), by log(1 + y) = 2 atanh(y / (2 + y)), whose argument is at most a third.
OUTRIDER_INLINE Floats softplus(Floats x) {
  const Floats y = exp(0 - abs(x)), z = y / (y + 2);
  const Floats series = polynomial(z * z, 2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7,
                                   2.0f / 5, 2.0f / 3, 2.0f);
  return fma(z, series, max(x, 0));
}

// Not among the functions of `activate`, since no matrix has it.
inline Floats signed_root(Floats x) {
  float lanes[kTile];
  store(lanes, x);
  for (float& y : lanes) y = y ? std::copysign(std::sqrt(std::max(std::fabs(y), 1e-6f)), y) : 0;
  return load(lanes);
}

OUTRIDER_INLINE Floats activate(Function function, Floats x) {
  switch (function) {
    case Function::silu:
      return x / (exp(0 - x) + 1);
    case Function::gelu:
      return gelu(x);
    case Function::gelu_tanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return x * sigmoid(x * fma(x * x, 0.044715f, 1) * 1.5957691f);
    case Function::relu2:
      return max(0, x) * max(0, x);
    case Function::sigmoid:
      return sigmoid(x);
    case Function::quick_gelu:
      return x * sigmoid(x * 1.702f);
    case Function::tanh:
      return tanh(x);
    default:
      return x;
  }
}

OUTRIDER_INLINE Floats activate(const Curve& curve, Floats x) {
  const auto [function, limit] = curve;
  if (function == Function::soft_cap || function == Function::situ) {
    const Floats capped = tanh(x / limit) * limit;
    return function == Function::situ ? capped * sigmoid(x) : capped;
  }
  if (function == Function::identity) return max(-limit, min(limit, x));
  if (function == Function::plus_one) return max(-limit, min(limit, x)) + 1;
  return activate(function, min(limit, x));
}

inline void execute(const Elementwise& op, Worker& worker) {
  constexpr int kPiece = 4096;  // so that the threads can share one row of logits
  // A row is cut where its factor changes, unless each column has its own.
  const bool shares_factor = op.per_factor > 1;
  const int width = shares_factor ? op.per_factor : op.width, pieces = ceil_div(width, kPiece);
  worker.split(*op.rows * (op.width / width) * pieces, [&](int item) {
    const size_t part = item / pieces;
    const int from = item % pieces * kPiece, to = std::min(from + kPiece, width);
    for (int i = from; i < to; i += kTile) {
      const size_t at = part * width + i;
      Floats y = activate(op.function, load(op.x + at, to - i) * op.inner);
      if (op.function == Function::signed_root) y = signed_root(y);
      y = y * op.outer;
      if (op.factors != nullptr) {
        y = y * (shares_factor ? Floats(op.factors[part]) : load(op.factors + at, to - i));
      }
      store(op.out + at, op.addend ? y + load(op.addend + at, to - i) : y, to - i);
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
