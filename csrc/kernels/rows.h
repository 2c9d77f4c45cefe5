// Ops that only move data.
#pragma once

#include "formats.h"

namespace outrider::OUTRIDER_ISA {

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

inline void execute(const TakeRows& op, Worker& worker) {
  const size_t width = op.width;
  worker.split(*op.rows, [&](int row) {
    std::copy_n(op.x + op.indices[row] * width, width, op.out + row * width);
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
