// The ops, as plain descriptions of work. ops/interface.py says what each one computes.
//
// Whatever changes from step to step, row counts included, is read through a pointer when the op
// runs. A list of ops can therefore be recorded once and replayed for any batch. Indices that one
// op gives another are floats, like every other activation.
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
  // How many of the rows before `index` it holds, which is also where it keeps that row.
  int before(int index) const {
    if (size == 1) return index;
    return index / (run * size) * run + std::clamp(index % (run * size) - rank * run, 0, run);
  }
};

// Keys and values as [tile of 16 KV slots][head][key or value][16 * padded head size]. Keys are
// transposed, [dimension][KV slot], so that scoring runs its lanes along positions. In int8, each
// head's tile ends in one more cache line: its bfloat16 scales, as [key or value][KV slot].
struct KVStorage {
  void* tiles;
  Format format;
  int heads, head_size;

  int padded_head_size() const { return round_up(head_size, kTile); }
  size_t tile_bytes() const {
    return 2 * kTile * (padded_head_size() * bits(format) / 8 + (format == Format::int8 ? 2 : 0));
  }
};

constexpr int kScaleGroup = 64;  // columns of an int8 row that share a scale

// Rows of `width` elements, padded to whole tiles. A paged cache has one row for each `ratio`
// tokens. A ring has `ring` rows for each slot, and from `fresh` on one for each token of a step.
struct RowStorage {
  void* rows;
  Format format;
  int width, ratio, ring, fresh;
  void* scales = nullptr;  // of int8 rows: bfloat16, [row][group]
  Shard shard = {};

  int groups() const { return ceil_div(width, kScaleGroup); }
};

// Where a step's tokens are.
struct Layout {
  const int32_t *rows, *spans;
  const int32_t* span_starts;  // first row of each span, and the end of the last
  const int32_t* slots;        // each span's row of `block_tables`
  const int32_t *positions, *block_tables;
  int table_width, block_size;
};

// Turns `size` dimensions from `offset` on. Absent when `table` is null.
struct Rotation {
  const float* table;  // [position][cosines, sines]
  int size, offset;
  bool interleaved, inverse;
};

struct Softmax {
  float scale;
  int window;                    // positions that a query sees, itself included
  const float* sinks = nullptr;  // optional: a logit for each query head
  float soft_cap = 0;            // 0 for none
  bool chunked = false;          // the window begins at a multiple of its size
  bool whole_span = false;       // a query also sees the rest of its span
  bool anchored = false;         // every query has the window of its span's first
};

struct Embed {
  const int32_t* rows;
  const int32_t* tokens;
  Matrix table;
  float* out;
};

// One part of a `join_heads`. With one head, it also serves `join`, the norms and `take_rows`.
struct Place {
  const int32_t *rows, *positions;  // only a rotation and gains need positions
  int heads, width;
  const float* x;  // points into the first head, as `out` does
  int x_stride;
  Norm norm;
  const float* bias;  // optional; it makes the norm a LayerNorm
  Rotation rotation;
  const float* gains;  // optional; by position
  float* out;
  int out_stride;
  const int32_t* indices = nullptr;  // optional, with one head: the rows of `x` to take
};

// out = outer * function(inner * x) * factors + addend
struct Elementwise {
  const int32_t* rows;
  const float* x;
  int width;
  Function function;
  float inner, outer;
  const float* factors;  // optional
  int per_factor;        // columns that share one
  const float* addend;   // optional
  float* out;
};

struct Linear {
  const int32_t* rows;
  const float* x;
  Norm norm;
  Matrix weight;
  float scale;
  const float* residual;  // optional
  float* out;
};

struct RotateAndStore {
  const int32_t* rows;
  const float* qkv;
  int query_heads;
  Norm query_norm, key_norm;
  Rotation rotation;
  const int32_t *positions, *kv_slots;
  KVStorage cache;
  float* queries;
  Shard shard = {};
};

struct Attend {
  Layout layout;
  const float* queries;
  int query_heads;
  KVStorage cache;
  Softmax softmax;
  float* out;
  Shard shard = {};
  float* log_sum_exp = nullptr;  // optional
};

enum class Scoring { softmax, sigmoid, sqrtsoftplus };

struct Route {
  const int32_t *rows, *tokens;
  const float* logits;
  int experts, chosen;
  Scoring scoring;
  int groups, groups_kept, ranked_by;
  bool normalize;
  float scale;
  const float *bias, *table;  // both optional
  float *choices, *weights;
  const float* gains = nullptr;  // optional
};

struct RoutedLinear {
  const int32_t* rows;
  const float* x;
  bool shared_input;  // or one for each choice
  const std::vector<Matrix>* stack;
  const float* choices;  // optional
  int chosen;
  float* out;
  int first = 0;  // the number of the stack's first matrix. Choosing one that it lacks gives zeros.
};

struct Combine {
  const int32_t* rows;
  const float* x;
  int parts, width;
  const float *weights, *residual;  // both optional
  float* out;
};

struct StoreRows {
  Layout layout;
  const float* x;
  RowStorage cache;
};

struct KeepRows {
  Layout layout;
  RowStorage cache;
  const float* x = nullptr;  // or else the ring's fresh rows
};

// A step's rows, and a float32 ring with those before them.
struct History {
  const float* x;
  RowStorage ring;
};

struct Convolution {
  const float* taps;  // [tap][channel]
  const float* bias;  // optional
  int size, channels, dilation;
  Function function;
};

struct Convolve {
  Layout layout;
  History history;
  Convolution convolution;
  float* out;
};

// The fields from `key_heads` to `skip` are those of Recurrence in ops/types.py.
struct Recur {
  Layout layout;
  const int32_t *bases, *settled;  // for each span
  History history;
  Convolution convolution;
  int key_heads, key_size, value_size, first_head, run;
  const float *rates, *decay_bias;
  float floor;        // 0 for none
  const float* skip;  // optional
  int heads, decays;  // how many decays a head has
  float* states;      // [slot][head][tile of 16 values][key][value]
  float* out;
};

struct Compress {
  Layout layout;
  RowStorage states;
  const float* position_bias;
  Norm norm;
  Rotation rotation;
  RowStorage entries;
};

struct SelectTop {
  Layout layout;
  const float* queries;
  const float* weights;  // optional
  int heads;
  RowStorage keys;
  int count;
  float* out;
  int block = 0;
};

struct Ungroup {
  const int32_t *rows, *positions;
  const float* selected;
  int count, ratio;
  float* out;
  bool own_apart = false;
};

struct AttendRows {
  Layout layout;
  const float* queries;
  int heads, width, value_width;
  Softmax softmax;    // its window is that of `recent`
  RowStorage recent;  // absent, like `entries`, when its rows are null
  RowStorage entries;
  const float* selected;  // optional
  int selected_count;
  float* out;
  float* log_sum_exp = nullptr;  // optional
};

struct HyperMix {
  const float *mix, *base, *scale;
  int width, streams;
  float epsilon;
};

struct HyperGates {
  const int32_t* rows;
  HyperMix mix;
  float* out;
};

struct HyperMerge {
  const int32_t* rows;
  HyperMix mix;
  int iterations, width;
  const float *streams, *update;
  float* out;
};

// One row of ops/types.py's DRAW.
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
  int rows, inputs, group;  // the last group is padded with zeros
  Format format, stored;
  const uint8_t* weights;
  size_t row_stride;
  uint8_t* codes;
  uint16_t* scales;  // float16
};

// Part of each block of a matrix that is stored row by row.
struct Section {
  const uint8_t* data;
  size_t row_stride, block_stride;
  int bytes;
};

// target ^= source << left >> right & mask, between 32-bit words of a block
struct Move {
  uint32_t source, target, left, right, mask;
};

// Turns rows into panels: quant/panels.py. A source block is its sections, each padded to words.
struct Interleave {
  int rows, blocks;
  std::vector<Section> sections;
  std::vector<Move> moves;      // in the order of their targets
  std::vector<uint32_t> flips;  // what each target word starts as
  std::vector<int> items;       // their widths, in bytes
  uint8_t* out;
};

// Reads memory and does nothing else: the ceiling for decoding.
struct Stream {
  const uint8_t* data;
  size_t bytes;
};

}  // namespace outrider
