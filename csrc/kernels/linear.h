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
#include "superblocks.h"

namespace outrider::OUTRIDER_ISA {

// Calls body<Format>() with the matrix's format.
template <class Body>
void with_format(const Matrix& matrix, Body&& body) {
  const auto use = [&]<class Chosen>(Chosen) { body.template operator()<Chosen>(); };
  const int group = matrix.group;
  switch (matrix.format) {
    case Format::int8:
      if (group == 16) return use(IntegerFormat<8, 16>{});
      return group == 32 ? use(IntegerFormat<8, 32>{}) : use(IntegerFormat<8, 64>{});
    case Format::int6:
      return use(IntegerFormat<6, 16>{});
    case Format::int5:
      return use(IntegerFormat<5, 32>{});
    case Format::int4:
      return group == 32 ? use(IntegerFormat<4, 32>{}) : use(IntegerFormat<4, 64>{});
    case Format::fp8:
      return group == 32 ? use(Fp8Format<32>{}) : use(Fp8Format<128>{});
    case Format::fp4:
      return use(IntegerFormat<4, 32, Levels::fp4>{});
    case Format::nvfp4:
      return use(IntegerFormat<4, 16, Levels::nvfp4>{});
    case Format::q4_1:
      return use(IntegerFormat<4, 32, Levels::plain>{});
    case Format::q5_1:
      return use(IntegerFormat<5, 32, Levels::plain>{});
    case Format::iq4_nl:
      return use(IntegerFormat<4, 32, Levels::table>{});
    case Format::superblock:
      return unrolled<std::size(kSuperblocks)>([&]<int Which>() {
        if (matrix.superblock == Which) use(SuperblockFormat<Which>{});
      });
    default:
      return with_element(matrix.format, [&]<class Element>() { use(FloatFormat<Element>{}); });
  }
}

// Up to here each thread prepares all the rows for itself, which is cheaper than a barrier.
constexpr int kRowsPreparedPrivately = 2;

// Hides where a pointer came from. Otherwise the compiler works out a tile's hundred addresses
// before the loop, and keeps them on the stack.
template <class T>
OUTRIDER_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

inline size_t row_scratch_bytes(const Matrix& matrix) {
  return 2 * (matrix.groups() * matrix.group + kTile) * sizeof(float);  // room to reorder
}

// Puts a row in the order of the matrix's columns, with zeros around it.
__attribute__((noinline)) inline void line_up(const float* x, const Norm& norm,
                                              const Matrix& matrix, float* columns) {
  const int padded = matrix.groups() * matrix.group + 1 - matrix.lead;
  columns = std::fill_n(columns, matrix.lead, 0.0f);
  normalize(x, matrix.inputs, norm, columns, padded);
  if (matrix.order != nullptr) {
    const float* plain = std::copy_n(columns, matrix.inputs, columns + padded) - matrix.inputs;
    for (int i = 0; i < matrix.inputs; ++i) columns[i] = plain[matrix.order[i]];
  }
}

// A band's inputs are stored as [group][row], the order in which `multiply_band` reads them.
template <class Format>
void prepare_row(const float* x, const Norm& norm, const Matrix& matrix, float* scratch,
                 typename Format::Input* input, int height) {
  line_up(x, norm, matrix, scratch);
  for (int group = 0, groups = matrix.groups(); group < groups; ++group, input += height) {
    input->assign(scratch + group * Format::kGroup);
  }
}

using Totals = Floats[2][kBand];  // for a panel from each half

template <class Format>
__attribute__((flatten, noinline)) void multiply_band(const Matrix& matrix, int panel,
                                                      const typename Format::Input* inputs,
                                                      int height, Totals& totals, int first_group,
                                                      int end_group) {
  for (auto& half : totals) std::fill_n(half, height, Floats(0));
  const bool has_offsets = matrix.has_offsets;
  const Codebook codebook = matrix.codebook;
  const size_t block_bytes = matrix.block_bytes();
  const uint8_t* block = matrix.panel(0, panel);
  const ptrdiff_t half_bytes = matrix.panel(1, panel) - block;
  block += first_group * block_bytes, inputs += first_group * height;
  for (int group = first_group; group < end_group;
       ++group, block += block_bytes, inputs += height) {
    if constexpr (Format::kRows == kBand) {
#pragma GCC unroll 1
      for (int half = 0; half < 2; ++half) {
        Format::accumulate(block + half * half_bytes, codebook, inputs, height, totals[half]);
      }
    } else {
      for_row_tiles<Format::kRows>(height, [&]<int Rows>(int row) {
        // A long prompt's inputs outgrow L2.
        const auto* later = reinterpret_cast<const char*>(inputs + 2 * height + row);
        OUTRIDER_UNROLL
        for (size_t at = 0; at < Rows * sizeof *inputs; at += kCacheLine)
          __builtin_prefetch(later + at);
#pragma GCC unroll 1
        for (int half = 0; half < 2; half += kPanels) {
          Tile tile{.has_offsets = has_offsets, .codebook = codebook};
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
}

// Rows of results are far apart, so the hardware foresees none of the lines that they go to.
OUTRIDER_INLINE void prefetch_results(const Matrix& matrix, int panel, const float* out) {
  __builtin_prefetch(out + panel * kTile, 1);
  if (!matrix.activation.gated) __builtin_prefetch(out + (matrix.panels() + panel) * kTile, 1);
}

// Writes residual + scale * activation(totals + bias) for one row of a panel from each half. It is
// not inlined, so that it is compiled once and not for every format.
__attribute__((flatten, noinline)) inline void finish_row(const Matrix& matrix, int panel,
                                                          const Totals& totals, int row,
                                                          float scale, const float* residual,
                                                          float* out) {
  const auto& [first, gated, second] = matrix.activation;
  const int columns[] = {panel * kTile, (matrix.panels() + panel) * kTile};
  const auto biased = [&](int half) {
    Floats y = totals[half][row];
    if (matrix.gains) y = y * load(matrix.gains + columns[half]);
    return matrix.bias ? y + load(matrix.bias + columns[half]) : y;
  };
  for (int half = 0; half < (gated ? 1 : 2); ++half) {
    const int column = columns[half], available = matrix.outputs - column;
    Floats y = activate(first, biased(half));
    if (gated) y = y * activate(second, biased(1));
    y = y * scale;
    store(out + column, residual ? y + load(residual + column, available) : y, available);
  }
}

template <class Format>
class MatrixProduct {
  using Input = typename Format::Input;

 public:
  explicit MatrixProduct(const Linear& op)
      : op_(op), rows_(*op.rows), groups_(op.weight.groups()) {}

  void run(Worker& worker) {
    const size_t row_bytes = row_scratch_bytes(op_.weight);
    const size_t input_bytes = sizeof(Input) * rows_ * groups_;
    const int pieces = pieces_of_inputs(worker);
    const size_t sum_bytes =
        (pieces > 1) * sizeof(Floats) * op_.weight.panels() * groups_ * 2 * rows_;
    auto* shared = static_cast<char*>(rows_ > kRowsPreparedPrivately || sum_bytes
                                          ? worker.shared_scratch(sum_bytes + input_bytes)
                                          : nullptr);
    if (rows_ <= kRowsPreparedPrivately) {
      auto* scratch = static_cast<char*>(worker.own_scratch(row_bytes + input_bytes));
      inputs_ = reinterpret_cast<Input*>(scratch + row_bytes);
      for (int row = 0; row < rows_; ++row) prepare(row, reinterpret_cast<float*>(scratch));
    } else {
      auto* scratch = static_cast<float*>(worker.own_scratch(row_bytes));
      inputs_ = reinterpret_cast<Input*>(shared + sum_bytes);
      worker.split(rows_, [&](int row) { prepare(row, scratch); });
    }
    if (pieces > 1) return multiply_in_pieces(worker, pieces, reinterpret_cast<Floats*>(shared));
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
    for (int row = 0; row < height; ++row) {
      prefetch_results(matrix, panel, op_.out + (first_row + row) * matrix.outputs);
    }
    multiply_band<Format>(matrix, panel, inputs_ + first_row * groups_, height, totals, 0, groups_);
    finish(panel, first_row, totals);
  }

  void finish(int panel, size_t first_row, const Totals& totals) const {
    for (int row = 0; row < band_height(first_row); ++row) {
      const size_t at = (first_row + row) * op_.weight.outputs;
      const float* residual = op_.residual ? op_.residual + at : nullptr;
      finish_row(op_.weight, panel, totals, row, op_.scale, residual, op_.out + at);
    }
  }

  // A router or a stream mixer has too few panels for a large team. In floats, each group has a sum
  // of its own, so threads can work those out and leave the adding, in order, to one.
  int pieces_of_inputs(const Worker& worker) const {
    constexpr int kLeastGroups = 16, kMostRows = 8;
    if (!std::is_same_v<Format, FloatFormat<float>> || rows_ > kMostRows) return 1;
    return std::min(worker.team_size() / op_.weight.panels(), groups_ / kLeastGroups);
  }

  void multiply_in_pieces(Worker& worker, int pieces, Floats* sums) const {
    const int panels = op_.weight.panels();
    const auto sums_of = [&](size_t panel, int group, int half) {
      return sums + ((panel * groups_ + group) * 2 + half) * rows_;
    };
    Totals totals;
    worker.split(panels * pieces, [&](int item) {
      const int panel = item / pieces, piece = item % pieces;
      for (int group = piece * groups_ / pieces; group < (piece + 1) * groups_ / pieces; ++group) {
        multiply_band<Format>(op_.weight, panel, inputs_, rows_, totals, group, group + 1);
        for (int half : {0, 1}) std::copy_n(totals[half], rows_, sums_of(panel, group, half));
      }
    });
    worker.split(panels, [&](int panel) {
      for (int half : {0, 1}) {
        for (int row = 0; row < rows_; ++row) {
          Floats total = 0;
          for (int group = 0; group < groups_; ++group)
            total = total + sums_of(panel, group, half)[row];
          totals[half][row] = total;
        }
      }
      finish(panel, 0, totals);
    });
  }

  const Linear& op_;
  const int rows_, groups_;
  Input* inputs_ = nullptr;
};

inline void execute(const Linear& op, Worker& worker) {
  with_format(op.weight, [&]<class Format>() { MatrixProduct<Format>(op).run(worker); });
}

// Reads rows out of the packed layout, so that a tied embedding and output head share one copy.
inline void execute(const Embed& op, Worker& worker) {
  const Matrix& table = op.table;
  void (*read_back)(const Matrix&, const uint8_t*, int, float*) = nullptr;
  with_format(table, [&]<class Format>() { read_back = Format::read_back; });
  auto* columns = static_cast<float*>(worker.own_scratch(row_scratch_bytes(table)));
  worker.split(*op.rows, [&](size_t row) {
    const int token = op.tokens[row], index = token / kTile;
    const uint8_t* block = table.panel(index / table.panels(), index % table.panels());
    for (int group = 0; group < table.groups(); ++group, block += table.block_bytes()) {
      read_back(table, block, token % kTile, columns + group * table.group);
    }
    float* out = op.out + row * table.inputs;
    const float gain = table.gains ? table.gains[token] : 1;
    for (int i = 0; i < table.inputs; ++i)
      out[table.order ? table.order[i] : i] = columns[table.lead + i] * gain;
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
