// Checks the module's arguments and turns them into the fields of ops. Only module.cpp includes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "dispatch.h"

namespace nb = nanobind;

namespace outrider {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<int32_t, 1>;
using Rows = Array<float, 2>;
using Vector = Array<float, 1>;
using Bytes = Array<uint8_t, 2>;
template <int Dimensions>
using StridedBytes = nb::ndarray<uint8_t, nb::ndim<Dimensions>, nb::device::cpu>;
// The tuples of ops/types.py.
using ShardFields = std::tuple<int, int, int>;
using OptionalNorm = std::optional<std::pair<Vector, double>>;
using RotationFields = std::tuple<Rows, int, bool, bool>;
using OptionalRotation = std::optional<RotationFields>;
using MixFields = std::tuple<Rows, Vector, Vector, double>;
using SoftmaxFields =
    std::tuple<double, std::optional<int>, std::optional<Vector>, double, bool, bool, bool>;
using CurveFields = std::pair<std::string, double>;
using ConvolutionFields = std::tuple<Rows, std::optional<Vector>, int, std::string>;
using RecurrenceFields = std::tuple<int, int, int, int, int, Vector, Vector, std::optional<double>,
                                    std::optional<Vector>>;
// The row counters for tokens and spans, then Batch's fields.
using LayoutBuffers = std::tuple<Ints, Ints, Ints, Ints, Ints, Array<int32_t, 2>, int>;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

Shard to_shard(const ShardFields& fields) {
  const auto [rank, size, run] = fields;
  require(0 <= rank && rank < size && run > 0, "there is no such shard");
  return {rank, size, run};
}

template <class Buffer>
auto* data_or_null(const std::optional<Buffer>& buffer, size_t size) {
  require(!buffer || buffer->size() == size, "a buffer has the wrong size");
  return buffer ? buffer->data() : nullptr;
}

// The names are in the order of the enumerators.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("backend 'cpu' has no kernel for " + name);
  return Enum(found - names.begin());
}

Format to_format(const std::string& name) {
  return named<Format>(name, {"float32", "bfloat16", "float16", "int8", "int6", "int5", "int4",
                              "fp8", "fp4", "Q4_1", "Q5_1", "IQ4_NL", "NVFP4"});
}

Function to_function(const std::string& name) {
  return named<Function>(name, {"identity", "silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "tanh",
                                "signed_root", "quick_gelu", "plus_one", "soft_cap", "situ"});
}

Curve to_curve(const CurveFields& fields) {
  return {to_function(fields.first), float(fields.second)};
}

// Whether the dimensions from `first` on have no gaps.
bool is_dense_from(const auto& bytes, int first) {
  int64_t size = 1;
  for (int i = bytes.ndim() - 1; i >= first; size *= bytes.shape(i--)) {
    if (bytes.shape(i) > 1 && bytes.stride(i) != size) return false;
  }
  return true;
}

void require_shape(const Rows& array, size_t rows, size_t width) {
  require(array.shape(0) == rows && array.shape(1) == width, "a buffer has the wrong shape");
}

Norm to_norm(const OptionalNorm& norm, size_t width) {
  if (!norm) return {nullptr, 0};
  require(norm->first.size() == width, "a norm has the wrong width");
  return {norm->first.data(), float(norm->second)};
}

Rotation to_rotation(const OptionalRotation& rotation, size_t width) {
  if (!rotation) return {};
  const auto& [table, offset, interleaved, inverse] = *rotation;
  require(offset >= 0 && offset + table.shape(1) <= width, "the rotation does not fit the head");
  return {table.data(), int(table.shape(1)), offset, interleaved, inverse};
}

Softmax to_softmax(const SoftmaxFields& fields, int heads) {
  const auto& [scale, window, sinks, soft_cap, chunked, whole_span, anchored] = fields;
  return {float(scale),
          window.value_or(INT32_MAX),
          data_or_null(sinks, heads),
          float(soft_cap),
          chunked,
          whole_span,
          anchored};
}

HyperMix to_mix(const MixFields& fields, int streams) {
  const auto& [mix, base, scale, epsilon] = fields;
  require(base.size() == mix.shape(1) && int(base.size()) >= streams,
          "the mix has the wrong width");
  return {mix.data(), base.data(), scale.data(), int(mix.shape(1)), streams, float(epsilon)};
}

History to_history(const Rows& x, const RowStorage& ring) {
  require(ring.ring > 0 && ring.format == Format::float32 && int(x.shape(1)) == ring.width,
          "the rows do not match their history");
  return {x.data(), ring};
}

Convolution to_convolution(const ConvolutionFields& fields, size_t channels) {
  const auto& [taps, bias, dilation, function] = fields;
  require(taps.shape(1) == channels && dilation > 0, "the taps do not match the channels");
  return {taps.data(), data_or_null(bias, channels), int(taps.shape(0)), int(channels),
          dilation,    to_function(function)};
}

int query_heads(const Rows& queries, const KVStorage& cache) {
  require(queries.shape(1) % (cache.heads * cache.head_size) == 0,
          "the query heads do not divide among the key heads");
  return queries.shape(1) / cache.head_size;
}

// What an op keeps of an argument: a buffer's address, or the narrower type of a number.
auto field(const auto& value) { return value; }
float field(double value) { return value; }
int field(size_t value) { return value; }

template <class... Traits>
auto* field(const nb::ndarray<Traits...>& buffer) {
  return buffer.data();
}

template <class Buffer>
auto* field(const std::optional<Buffer>& buffer) {
  return buffer ? buffer->data() : nullptr;
}

Layout field(const LayoutBuffers& buffers) {
  const auto& [rows, spans, starts, slots, positions, tables, block_size] = buffers;
  return {rows.data(),      spans.data(),  starts.data(),        slots.data(),
          positions.data(), tables.data(), int(tables.shape(1)), block_size};
}

template <class Kind>
Kind make(const auto&... arguments) {
  return Kind{field(arguments)...};
}

}  // namespace outrider
