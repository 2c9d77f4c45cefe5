// Bindings for matrix.h.
#pragma once

#include <algorithm>

#include "module.h"

namespace outrider {

inline bool has_kernel(Format format, int group) {
  if (format == Format::int6) return group == 16;
  if (group == 16) return format == Format::int8;
  if (group == 64) return format == Format::int8 || format == Format::int4;
  return group == 32 || (group == 128 && format == Format::fp8);
}

inline void make_matrix(Matrix* self, Array<uint8_t, 3> blocks, Format format, int outputs,
                        int inputs, int group, bool gated, bool has_offsets,
                        std::optional<Ints> order, const Matrix* below) {
  require(has_kernel(format, group), "no kernel has this group size");
  require(!has_offsets || (format >= Format::int8 && format <= Format::int4),
          "only integers have offsets");
  require(!below || (below->inputs == inputs && !gated && !below->gated),
          "the matrices do not stack");
  if (order) {
    const auto is_input = [&](int32_t i) { return 0 <= i && i < inputs; };
    require(int(order->size()) == inputs &&
                std::all_of(order->data(), order->data() + inputs, is_input),
            "the order does not match the inputs");
  }
  const Matrix matrix{blocks.data(), format, outputs,     inputs,
                      group,         gated,  has_offsets, order ? order->data() : nullptr,
                      below};
  const size_t scale_bytes = format == Format::fp8 ? 4 : bits(format) <= 8 ? 2 : 0;
  require(int(blocks.shape(0)) == 2 * matrix.panels() && int(blocks.shape(1)) == matrix.groups() &&
              blocks.shape(2) ==
                  kTile * (group * bits(format) / 8 + scale_bytes) + matrix.offset_bytes(),
          "the blocks do not match the matrix");
  new (self) Matrix(matrix);
}

inline void bind_matrix(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("int8", Format::int8)
      .value("int6", Format::int6)
      .value("int5", Format::int5)
      .value("int4", Format::int4)
      .value("fp8", Format::fp8)
      .value("fp4", Format::fp4)
      .value("mxfp4", Format::mxfp4);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, exact("blocks"), "format"_a, "outputs"_a, "inputs"_a, "group"_a,
           "gated"_a, "has_offsets"_a, exact("order").none(), "below"_a.none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 9>(), nb::keep_alive<1, 10>())
      .def_prop_ro("outputs", &Matrix::all_outputs)
      .def_ro("inputs", &Matrix::inputs);
}

}  // namespace outrider
