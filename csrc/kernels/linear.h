// The matrix kernel: one loop for every format and every number of rows.
//
// Weights are read once, in storage order. Each block stays in L1 while all the rows of a band
// pass over it, so memory streams evenly behind the arithmetic and extra rows are close to free
// until the multipliers fill up. That is what makes verifying a draft cheap.
//
// A thread works on a panel from each half of the matrix at once: one core reads two streams
// about a fifth faster than one.
#pragma once

#include "formats.h"

namespace outrider::OUTRIDER_ISA {

// Rows that share a pass over a panel: their totals (6 KiB) sit in L1 beside the block, and every
// instruction set's tile height but one divides it.
constexpr int kBand = 48;

// Up to here each thread prepares all the rows for itself, which is cheaper than a barrier.
constexpr int kRowsPreparedPrivately = 2;

// Hides where a pointer came from. Otherwise the compiler works out a tile's hundred addresses
// before the loop, and keeps them on the stack.
template <class T>
OUTRIDER_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class Format>
class MatrixProduct {
  using Input = typename Format::Input;

 public:
  explicit MatrixProduct(const Linear& op)
      : op_(op), rows_(*op.rows), groups_(op.weight.groups()) {}

  void run(Worker& worker) {
    const size_t row_bytes = (groups_ * Format::kGroup + kTile) * sizeof(float);
    const size_t input_bytes = sizeof(Input) * rows_ * groups_;
    if (rows_ <= kRowsPreparedPrivately) {
      auto* scratch = static_cast<char*>(worker.own_scratch(row_bytes + input_bytes));
      inputs_ = reinterpret_cast<Input*>(scratch + row_bytes);
      for (int row = 0; row < rows_; ++row) prepare(row, reinterpret_cast<float*>(scratch));
    } else {
      auto* scratch = static_cast<float*>(worker.own_scratch(row_bytes));
      inputs_ = static_cast<Input*>(worker.shared_scratch(input_bytes));
      worker.split(rows_, [&](int row) { prepare(row, scratch); });
    }
    const int bands = ceil_div(rows_, kBand);
    worker.split(op_.weight.panels() * bands,
                 [&](int item) { multiply(item / bands, item % bands * kBand); });
  }

 private:
  int band_height(int first_row) const { return std::min(kBand, rows_ - first_row); }

  // Inputs are stored as [band][group][row], the order in which `multiply` reads them.
  void prepare(int row, float* scratch) {
    const int width = op_.weight.inputs, first_row = row / kBand * kBand;
    normalize(op_.x + size_t(row) * width, width, op_.norm, scratch, groups_ * Format::kGroup + 1);
    Input* input = inputs_ + size_t(first_row) * groups_ + (row - first_row);
    for (int group = 0; group < groups_; ++group, input += band_height(first_row)) {
      input->assign(scratch + group * Format::kGroup);
    }
  }

  __attribute__((flatten)) void multiply(int panel, int first_row) const {
    const int height = band_height(first_row);
    Floats totals[2][kBand];
    for (auto& half : totals) std::fill_n(half, height, Floats(0));
    const size_t panel_bytes = size_t(groups_) * Format::kBlockBytes;
    const size_t half_bytes = op_.weight.panels() * panel_bytes;
    const uint8_t* block = op_.weight.blocks + panel * panel_bytes;
    const Input* inputs = inputs_ + size_t(first_row) * groups_;
    for (int group = 0; group < groups_; ++group, block += Format::kBlockBytes, inputs += height) {
      for_row_tiles<Format::kRows>(height, [&]<int Rows>(int row) {
#pragma GCC unroll 1
        for (int half = 0; half < 2; ++half) {
          Format::template accumulate<Rows>(opaque(block + half * half_bytes), opaque(inputs + row),
                                            opaque(totals[half] + row));
        }
      });
    }
    for (int row = 0; row < height; ++row) {
      finish(first_row + row, panel, totals[0][row], totals[1][row]);
    }
  }

  void finish(int row, int panel, Floats low, Floats high) const {
    const int low_column = panel * kTile, high_column = (op_.weight.panels() + panel) * kTile;
    if (op_.bias != nullptr) {
      low = low + load(op_.bias + low_column);
      high = high + load(op_.bias + high_column);
    }
    if (op_.weight.gated) return write(row, low_column, low / (exp(0 - low) + 1) * high);
    write(row, low_column, low);
    write(row, high_column, high);
  }

  void write(int row, int column, Floats values) const {
    const int available = op_.weight.outputs - column;
    const size_t at = size_t(row) * op_.weight.outputs + column;
    if (op_.residual != nullptr) values = values + load(op_.residual + at, available);
    store(op_.out + at, values, available);
  }

  const Linear& op_;
  const int rows_, groups_;
  Input* inputs_ = nullptr;
};

inline void execute(const Linear& op, Worker& worker) {
  with_format(op.weight, [&]<class Format>() { MatrixProduct<Format>(op).run(worker); });
}

}  // namespace outrider::OUTRIDER_ISA
