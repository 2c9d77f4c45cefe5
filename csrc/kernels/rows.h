// Ops that only move data.
#pragma once

#include "formats.h"

namespace outrider::OUTRIDER_ISA {

// Reads rows out of the packed layout, so that a tied embedding and output head share one copy.
inline void execute(const Embed& op, Worker& worker) {
  with_format(op.table, [&]<class Format>() {
    worker.split(*op.rows, [&](int row) {
      const int token = op.tokens[row], half = token % kPanel / kTile, lane = token % kTile;
      const uint8_t* panel =
          op.table.blocks + size_t(token / kPanel) * op.table.groups() * Format::kBlockBytes;
      float* out = op.out + size_t(row) * op.table.inputs;
      for (int i = 0; i < op.table.inputs; ++i) {
        const uint8_t* block = panel + i / Format::kGroup * Format::kBlockBytes;
        out[i] = Format::weight(block, half, lane, i % Format::kGroup);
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

inline void execute(const Stream& op, Worker& worker) {
  constexpr size_t kPiece = 1 << 18;
  worker.split(op.bytes / kPiece, [&](int piece) {
    const volatile uint8_t* data = op.data + piece * kPiece;
    for (size_t at = 0; at < kPiece; at += kCacheLine) {
      __builtin_prefetch(const_cast<const uint8_t*>(data) + at + kPrefetchDistance);
      data[at];
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
