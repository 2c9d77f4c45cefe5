// Ops that only move data.
#pragma once

#include "formats.h"

namespace outrider::OUTRIDER_ISA {

// Reads rows out of the packed layout, so that a tied embedding and output head share one copy.
inline void execute(const Embed& op, Worker& worker) {
  with_format(op.table, [&]<class Format>() {
    worker.split(*op.rows, [&](int row) {
      const int token = op.tokens[row], lane = token % kTile;
      const uint8_t* panel =
          op.table.blocks + size_t(token / kTile) * op.table.groups() * Format::kBlockBytes;
      float* out = op.out + size_t(row) * op.table.inputs;
      for (int i = 0; i < op.table.inputs; ++i) {
        const uint8_t* block = panel + i / Format::kGroup * Format::kBlockBytes;
        out[i] = Format::weight(block, lane, i % Format::kGroup);
      }
    });
  });
}

inline void execute(const TakeRows& op, Worker& worker) {
  const size_t width = op.width;
  worker.split(*op.rows, [&](int row) {
    std::copy_n(op.x + op.indices[row] * width, width, op.out + row * width);
  });
}

inline void execute(const Place& op, Worker& worker) {
  worker.split(*op.rows, [&](size_t row) {
    normalize(op.x + row * op.width, op.width, op.norm, op.out + row * op.out_width, op.width);
  });
}

// In the matrix kernel's pattern: two streams for each thread.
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
