// The ops, as plain descriptions of work. ops/base.py says what each one computes.
//
// Whatever changes from step to step, row counts included, is read through a pointer when the op
// runs. A list of ops can therefore be recorded once and replayed for any batch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "matrix.h"
#include "team.h"

namespace outrider {

// Optional RMS normalisation: absent when `weight` is null.
struct Norm {
  const float* weight;
  float epsilon;
};

// One rank's share of a cache: ops/shard.py.
struct Shard {
  int rank = 0, size = 1, run = 1;

  bool holds(int index) const { return size == 1 || index / run % size == rank; }
  int before(int index) const {
    if (size == 1) return index;
    return index / (run * size) * run + std::clamp(index % (run * size) - rank * run, 0, run);
  }
};

// Keys and values as [tile of 16 slots][head][key or value][16 * padded head size]. Keys are
// transposed, [dimension][slot], so that scoring runs its lanes along positions. In int8, each
// head's tile ends in one more cache line: its bfloat16 scales, as [key or value][slot].
struct Cache {
  void* tiles;
  Format format;
  int heads, head_size;

  int padded_head_size() const { return round_up(head_size, kTile); }
  size_t tile_bytes() const {
    return 2 * kTile * (padded_head_size() * bits(format) / 8 + (format == Format::int8 ? 2 : 0));
  }
};

struct Embed {
  const int32_t* rows;
  const int32_t* tokens;
  Matrix table;
  float* out;
};

struct TakeRows {
  const int32_t* rows;
  const int32_t* indices;
  const float* x;
  int width;
  float* out;
};

// One part of a `join`.
struct Place {
  const int32_t* rows;
  const float* x;
  int width;
  Norm norm;
  float* out;
  int out_width;
};

struct Linear {
  const int32_t* rows;
  const float* x;
  Norm norm;
  Matrix weight;
  const float* bias;      // optional; padded like the outputs
  const float* residual;  // optional
  float* out;
};

struct RotateAndStore {
  const int32_t* rows;
  const float* qkv;
  int query_heads;
  Norm query_norm, key_norm;
  const float* rotations;  // [position][cosines, sines]
  int rotary_size;
  const int32_t* positions;
  const int32_t* slots;
  Cache cache;
  float* queries;
  Shard shard = {};
};

struct Attend {
  const int32_t* spans;
  const float* queries;
  int query_heads;
  Cache cache;
  const int32_t* span_starts;  // first row of each span, and the end of the last
  const int32_t* seats;        // each span's row of `block_tables`
  const int32_t* positions;
  const int32_t* block_tables;
  int table_width, block_size;
  float scale;
  int window;  // positions that a query sees, itself included
  float* out;
  Shard shard = {};
  float* log_mass = nullptr;  // optional
};

// One row of ops/base.py's DRAW.
struct Draw {
  uint64_t key;
  float temperature, top_p, min_p;
  int32_t top_k;
};

struct Sample {
  int rows, vocabulary;
  const float* logits;
  const Draw* draws;
  int32_t* tokens;
};

struct LogSumExp {
  int rows, width;
  const float* x;
  float* out;
};

struct Quantize {
  int rows, inputs, group;  // `group` divides `inputs`
  Format format;
  const float* weights;
  uint8_t* codes;
  float* scales;  // each exactly a float16
};

// Reads memory and does nothing else: the ceiling for decoding.
struct Stream {
  const uint8_t* data;
  size_t bytes;
};

}  // namespace outrider
