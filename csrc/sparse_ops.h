// The ops of ops/sparse.py: experts, attention over rows that all heads share, and
// hyper-connections. Indices travel as floats, like every other activation.
#pragma once

#include "ops.h"

namespace outrider {

constexpr int kScaleGroup = 64;  // columns of an int8 row that share a scale

// Rows of `width` elements, padded to whole tiles. A paged cache has one row for each `ratio`
// tokens. A ring has `ring` rows for each seat, and from `fresh` on one for each token of a step.
struct RowCache {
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
  const int32_t *span_starts, *seats, *positions, *block_tables;
  int table_width, block_size;
};

// Turns `size` dimensions from `offset` on. Absent when `table` is null.
struct Rotation {
  const float* table;  // [position][cosines, sines]
  int size, offset;
  bool interleaved, inverse;
};

// One part of a `join_heads`. The pointers are to the part in the first head.
struct PlaceHeads {
  const int32_t *rows, *positions;
  int heads, width;
  const float* x;
  int x_stride;
  Norm norm;
  const float* bias;  // optional; it makes the norm a LayerNorm
  Rotation rotation;
  const float* gains;  // optional; by position
  float* out;
  int out_stride;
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
};

struct RoutedLinear {
  const int32_t* rows;
  const float* x;
  bool shared_input;  // or one for each slot
  const std::vector<Matrix>* stack;
  const float* choices;  // optional
  int slots;
  float limit;
  float* out;
};

struct Combine {
  const int32_t* rows;
  const float* x;
  int slots, width;
  const float *weights, *residual;  // both optional
  float* out;
};

struct StoreRows {
  Layout layout;
  const float* x;
  RowCache cache;
};

struct KeepRows {
  Layout layout;
  RowCache cache;
};

struct Compress {
  Layout layout;
  RowCache states;
  const float* position_bias;
  Norm norm;
  Rotation rotation;
  RowCache entries;
};

struct SelectTop {
  Layout layout;
  const float *queries, *weights;
  int heads;
  RowCache keys;
  int count;
  float* out;
};

struct AttendRows {
  Layout layout;
  const float* queries;
  int heads, width, value_width;
  float scale;
  RowCache recent;  // absent, like `entries`, when its rows are null
  int window;
  RowCache entries;
  const float* selected;  // optional
  int selected_count;
  const float* sinks;  // optional
  float* out;
  float* log_mass = nullptr;  // optional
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

}  // namespace outrider
