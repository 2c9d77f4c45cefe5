// The matrix kernel: one loop for every format and every number of rows.
//
// Weights are read once, in storage order. Each block stays in L1 while all the rows of a band
// pass over it, so memory streams evenly behind the arithmetic and extra rows are close to free
// until the multipliers fill up. That is what makes verifying a draft cheap.
//
// A thread works on a panel from each half of the matrix at once: one core reads two streams
// about a fifth faster than one.
#pragma once

#include "elementwise.h"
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
size_t row_scratch_bytes(const Matrix& matrix) {
  return 2 * (matrix.groups() * Format::kGroup + kTile) * sizeof(float);  // room to reorder
}

// A band's inputs are stored as [group][row], the order in which `multiply_band` reads them.
template <class Format>
void prepare_row(const float* x, const Norm& norm, const Matrix& matrix, float* scratch,
                 typename Format::Input* input, int height) {
  const int padded = matrix.groups() * Format::kGroup + 1;
  normalize(x, matrix.inputs, norm, scratch, padded);
  if (matrix.order != nullptr) {
    const float* plain = std::copy_n(scratch, matrix.inputs, scratch + padded) - matrix.inputs;
    for (int i = 0; i < matrix.inputs; ++i) scratch[i] = plain[matrix.order[i]];
  }
  for (int group = 0, groups = matrix.groups(); group < groups; ++group, input += height) {
    input->assign(scratch + group * Format::kGroup);
  }
}

using Totals = Floats[2][kBand];  // for a panel from each half

template <class Format>
__attribute__((flatten, noinline)) void multiply_band(const Matrix& matrix, int panel,
                                                      const typename Format::Input* inputs,
                                                      int height, Totals& totals) {
  for (auto& half : totals) std::fill_n(half, height, Floats(0));
  const int groups = matrix.groups();
  const bool has_offsets = matrix.has_offsets;
  const size_t block_bytes = Format::kBlockBytes + matrix.offset_bytes();
  const size_t panel_bytes = groups * block_bytes;
  const size_t half_bytes = matrix.panels() * panel_bytes;
  const uint8_t* block = matrix.blocks + panel * panel_bytes;
  for (int group = 0; group < groups; ++group, block += block_bytes, inputs += height) {
    for_row_tiles<Format::kRows>(height, [&]<int Rows>(int row) {
#pragma GCC unroll 1
      for (int half = 0; half < 2; half += kPanels) {
        Tile tile{.has_offsets = has_offsets};
        OUTRIDER_UNROLL
        for (int i = 0; i < kPanels; ++i) {
          tile.blocks[i] = opaque(block + (half + i) * half_bytes);
          tile.totals[i] = opaque(totals[half + i] + row);
        }
        Format::template accumulate<Rows>(tile, opaque(inputs + row));
      }
    });
  }
}

// Writes residual + scale * activation(totals + bias) for one row of a panel from each half. It is
// not inlined, so that it is compiled once and not for every format.
__attribute__((flatten, noinline)) inline void finish_row(const Matrix& matrix, int panel,
                                                          const Totals& totals, int row,
                                                          float scale, const float* residual,
                                                          float* out) {
  const auto [function, gated, limit] = matrix.activation;
  const int columns[] = {panel * kTile, (matrix.panels() + panel) * kTile};
  const auto biased = [&](int half) {
    return matrix.bias ? totals[half][row] + load(matrix.bias + columns[half]) : totals[half][row];
  };
  for (int half = 0; half < (gated ? 1 : 2); ++half) {
    const int column = columns[half], available = matrix.outputs - column;
    Floats y = activate(function, min(limit, biased(half)));
    if (gated) y = y * min(limit, max(-limit, biased(1)));
    y = y * scale;
    store(out + column, residual ? y + load(residual + column, available) : y, available);
  }
}

template <class Format>
class MatrixProduct {
  using Input = typename Format::Input;

 public:
  MatrixProduct(const Linear& op, int out_width)
      : op_(op), rows_(*op.rows), groups_(op.weight.groups()), out_width_(out_width) {}

  void run(Worker& worker) {
    const size_t row_bytes = row_scratch_bytes<Format>(op_.weight);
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

  void prepare(size_t row, float* scratch) const {
    const size_t first_row = row / kBand * kBand;
    prepare_row<Format>(op_.x + row * op_.weight.inputs, op_.norm, op_.weight, scratch,
                        inputs_ + first_row * groups_ + (row - first_row), band_height(first_row));
  }

  void multiply(int panel, size_t first_row) const {
    const Matrix& matrix = op_.weight;
    const int height = band_height(first_row);
    Totals totals;
    multiply_band<Format>(matrix, panel, inputs_ + first_row * groups_, height, totals);
    for (int row = 0; row < height; ++row) {
      const size_t at = (first_row + row) * out_width_;
      const float* residual = op_.residual ? op_.residual + at : nullptr;
      finish_row(matrix, panel, totals, row, op_.scale, residual, op_.out + at);
    }
  }

  const Linear& op_;
  const int rows_, groups_, out_width_;
  Input* inputs_ = nullptr;
};

inline void execute(const Linear& op, Worker& worker) {
  const int width = op.weight.all_outputs();
  for (Linear part = op;; part.weight = *part.weight.below) {
    with_format(part.weight,
                [&]<class Format>() { MatrixProduct<Format>(part, width).run(worker); });
    if (part.weight.below == nullptr) return;
    part.out += part.weight.outputs;
    if (part.residual != nullptr) part.residual += part.weight.outputs;
  }
}

// Reads rows out of the packed layout, so that a tied embedding and output head share one copy.
inline void execute(const Embed& op, Worker& worker) {
  with_format(op.table, [&]<class Format>() {
    worker.split(*op.rows, [&](int row) {
      const int token = op.tokens[row], lane = token % kTile;
      const Matrix& table = op.table;
      const size_t block_bytes = Format::kBlockBytes + table.offset_bytes();
      const uint8_t* panel = table.blocks + size_t(token / kTile) * table.groups() * block_bytes;
      float* out = op.out + size_t(row) * table.inputs;
      for (int i = 0; i < table.inputs; ++i) {
        const uint8_t* block = panel + i / Format::kGroup * block_bytes;
        float weight = Format::weight(block, lane, i % Format::kGroup);
        if (table.has_offsets) weight += float(offsets<Format>(block)[lane]);
        out[table.order ? table.order[i] : i] = weight;
      }
    });
  });
}

// Reads as the matrix kernel does, with two streams for each thread.
inline void execute(const Stream& op, Worker& worker) {
  constexpr size_t kPiece = 1 << 17;
  const size_t pieces = op.bytes / kPiece / 2;
  worker.split(pieces, [&](size_t piece) {
    for (size_t at = piece * kPiece; at < (piece + 1) * kPiece; at += kCacheLine) {
      for (const uint8_t* line : {op.data + at, op.data + pieces * kPiece + at}) {
        __builtin_prefetch(line + kPrefetchDistance);
        asm volatile("" : : "r"(*line));
      }
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
