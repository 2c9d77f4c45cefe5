// The pieces that the matrix and attention kernels share.
#pragma once

#include <utility>

#include "../simd/floats.h"

namespace outrider::OUTRIDER_ISA {

// Covers `rows` rows with calls of body<Rows>(first row), in tiles of at most `Most`.
template <int Most, class Body>
OUTRIDER_INLINE void for_row_tiles(int rows, Body&& body, int row = 0) {
  for (; rows - row >= Most; row += Most) body.template operator()<Most>(row);
  if constexpr (Most > 1) {
    if (row < rows) for_row_tiles<Most - 1>(rows, body, row);
  }
}

// Calls body<I>() for each I below `Count`, for loops whose every turn must be compiled apart.
template <int Count, class Body>
OUTRIDER_INLINE void unrolled(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, Count>{});
}

// The compiler would gather a loop's prefetches into a burst, which stalls the arithmetic.
OUTRIDER_INLINE void prefetch_here(const void* address) {
  asm volatile("" ::: "memory");
  __builtin_prefetch(address);
}

template <int Panels, int Rows, class Body>
OUTRIDER_INLINE void for_each_sum(Floats (&sums)[Panels][Rows], Body&& body) {
  OUTRIDER_UNROLL
  for (int panel = 0; panel < Panels; ++panel) {
    OUTRIDER_UNROLL
    for (int row = 0; row < Rows; ++row) body(sums[panel][row], panel, row);
  }
}

// sums[panel][row] += a[row] * column(panel)
template <int Panels, int Rows, class Column>
OUTRIDER_INLINE void add_products(Floats (&sums)[Panels][Rows], const float* a, int a_stride,
                                  Column&& column) {
  Floats columns[Panels];
  OUTRIDER_UNROLL
  for (int panel = 0; panel < Panels; ++panel) columns[panel] = column(panel);
  OUTRIDER_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Floats factor = a[row * a_stride];
    OUTRIDER_UNROLL
    for (int panel = 0; panel < Panels; ++panel) {
      sums[panel][row] = fma(factor, columns[panel], sums[panel][row]);
    }
  }
}

// sums[panel][row] += a[row][k] * b[panel][k] for k in order, where b[panel][k] is 16 elements
// wide. Meanwhile it fetches as many elements from `upcoming`.
template <int Panels, int Rows, class Element>
OUTRIDER_INLINE void multiply_add(Floats (&sums)[Panels][Rows], const float* a, int a_stride,
                                  const Element* const (&b)[Panels], int b_stride, int depth,
                                  const Element* const (&upcoming)[Panels]) {
  constexpr int kPerLine = kCacheLine / (kTile * sizeof(Element));
  // Inlined any later, the sums would live in memory and be stored at every step.
  const auto step = [&](int k) __attribute__((always_inline)) {
    add_products(sums, a + k, a_stride, [&](int panel) { return load(b[panel] + k * b_stride); });
  };
  int k = 0;
#pragma GCC unroll 1
  for (; k + kPerLine <= depth; k += kPerLine) {
    OUTRIDER_UNROLL
    for (const Element* each : upcoming) __builtin_prefetch(each + k * kTile);
    OUTRIDER_UNROLL
    for (int within = 0; within < kPerLine; ++within) step(k + within);
  }
  for (int left = 1; left < kPerLine && k < depth; ++left) step(k++);
}

// Calls body<Element>() with the C++ type of a float format.
template <class Body>
void with_element(Format format, Body&& body) {
  if (format == Format::float32) return body.template operator()<float>();
  if (format == Format::float16) return body.template operator()<Float16>();
  body.template operator()<BFloat16>();
}

// Writes the normalised row, or a plain copy if there is no norm, with zeros up to `padded_width`.
inline void normalize(const float* x, int width, const Norm& norm, float* out, int padded_width) {
  std::fill(out + width, out + padded_width, 0.0f);
  if (norm.weight == nullptr) return void(std::copy_n(x, width, out));
  Floats squares = 0;
  for (int i = 0; i < width; i += kTile) {
    const Floats values = load(x + i, width - i);
    squares = fma(values, values, squares);
  }
  const float inverse = 1 / std::sqrt(sum(squares) / width + norm.epsilon);
  for (int i = 0; i < width; i += kTile) {
    store(out + i, load(x + i, width - i) * inverse * load(norm.weight + i, width - i), width - i);
  }
}

}  // namespace outrider::OUTRIDER_ISA
