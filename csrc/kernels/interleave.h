// Puts stored weights in the order that the matrix kernel reads. It knows no format: to it, each
// is a permutation of a block's bits, which it applies to the 16 rows of a panel at once.
#pragma once

#include <numeric>

#include "tiles.h"

namespace outrider::OUTRIDER_ISA {

struct alignas(kCacheLine) Line {
  uint32_t lanes[kTile];
};

// Spare lanes repeat the last row.
inline Line* transpose(const Section& section, int first_row, int rows, size_t block, Line* words) {
  const int whole = section.bytes / 4, left = section.bytes % 4;
  for (int lane = 0; lane < kTile; ++lane) {
    const size_t row = std::min(first_row + lane, rows - 1);
    const uint8_t* bytes = section.data + row * section.row_stride + block * section.block_stride;
    for (int i = 0; i < whole; ++i) words[i].lanes[lane] = read<uint32_t>(bytes + 4 * i);
    uint32_t last = 0;
    for (int i = 0; i < 3; ++i) last |= i < left ? bytes[4 * whole + i] << 8 * i : 0;
    words[whole].lanes[lane] = last;
  }
  return words + whole + (left > 0);
}

inline void permute(const Interleave& op, const Line* sources, Line* targets) {
  const Move *move = op.moves.data(), *end = move + op.moves.size();
  for (uint32_t target = 0; target < op.flips.size(); ++target) {
    BitVector parts[kParts];
    for (BitVector& part : parts) part = BitVector{} + op.flips[target];
    for (; move < end && move->target == target; ++move) {
      for (int part = 0; part < kParts; ++part) {
        const auto words = read<BitVector>(sources[move->source].lanes + part * kLanes);
        parts[part] ^= words << move->left >> move->right & move->mask;
      }
    }
    std::memcpy(targets + target, parts, sizeof parts);
  }
}

template <class Item>
OUTRIDER_INLINE void write_item(const Line& line, int shift, uint8_t* out) {
  Item items[kTile];
  for (int lane = 0; lane < kTile; ++lane) items[lane] = line.lanes[lane] >> shift;
  std::memcpy(out, items, sizeof items);
}

inline void execute(const Interleave& op, Worker& worker) {
  const size_t block_bytes = kTile * std::accumulate(op.items.begin(), op.items.end(), 0);
  size_t words = op.flips.size();
  for (const Section& section : op.sections) words += section.bytes / 4 + 1;
  auto* targets = static_cast<Line*>(worker.own_scratch(words * sizeof(Line)));
  Line* sources = targets + op.flips.size();
  worker.split(ceil_div(op.rows, kTile), [&](size_t panel) {
    uint8_t* out = op.out + panel * op.blocks * block_bytes;
    for (int block = 0; block < op.blocks; ++block) {
      Line* next = sources;
      for (const Section& each : op.sections)
        next = transpose(each, panel * kTile, op.rows, block, next);
      permute(op, sources, targets);
      int at = 0;
      for (const int width : op.items) {
        if (width == 4) write_item<uint32_t>(targets[at / 4], 0, out);
        if (width == 2) write_item<uint16_t>(targets[at / 4], at % 4 * 8, out);
        if (width == 1) write_item<uint8_t>(targets[at / 4], at % 4 * 8, out);
        at += width, out += width * kTile;
      }
    }
  });
}

}  // namespace outrider::OUTRIDER_ISA
