// What the bindings share. They check each buffer's type and shape, so the kernels need not.
//
// A program keeps addresses, not references. Its caller keeps the buffers alive, and the row
// counts and indices in them within bounds.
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
using namespace nb::literals;

namespace outrider {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<int32_t, 1>;
using Rows = Array<float, 2>;
using Vector = Array<float, 1>;
using ShardFields = std::tuple<int, int, int>;

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

inline Shard to_shard(const ShardFields& fields) {
  const auto [rank, size, run] = fields;
  require(0 <= rank && rank < size && run > 0, "there is no such shard");
  return {rank, size, run};
}

template <class Buffer>
auto* data_or_null(const std::optional<Buffer>& buffer) {
  return buffer ? buffer->data() : nullptr;
}

template <class Buffer>
auto* data_or_null(const std::optional<Buffer>& buffer, size_t size) {
  require(!buffer || buffer->size() == size, "a buffer has the wrong size");
  return data_or_null(buffer);
}

struct Stack {
  std::vector<Matrix> matrices;
};

struct Program {
  std::vector<Op> ops;
};

// Without this, nanobind would hand an op a temporary copy of a buffer of the wrong type.
inline auto exact(const char* name) { return nb::arg(name).noconvert(); }

void bind_ops(nb::class_<Program>& program);

}  // namespace outrider
