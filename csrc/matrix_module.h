// Bindings for matrix.h.
#pragma once

#include "module.h"

namespace outrider {

inline void make_matrix(Matrix* self, Array<uint8_t, 3> blocks, Format format, int outputs,
                        int inputs, int group, bool gated) {
  require(group == 32 || (group == 64 && format == Format::int8) ||
              (group == 128 && format == Format::fp8),
          "no kernel has this group size");
  const Matrix matrix{blocks.data(), format, outputs, inputs, group, gated};
  const size_t scale_bytes = format == Format::fp8 ? 4 : bits(format) <= 8 ? 2 : 0;
  require(int(blocks.shape(0)) == 2 * matrix.panels() && int(blocks.shape(1)) == matrix.groups() &&
              blocks.shape(2) == kTile * (group * bits(format) / 8 + scale_bytes),
          "the blocks do not match the matrix");
  new (self) Matrix(matrix);
}

inline void bind_matrix(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("fp8", Format::fp8)
      .value("fp4", Format::fp4);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, exact("blocks"), "format"_a, "outputs"_a, "inputs"_a, "group"_a,
           "gated"_a, nb::keep_alive<1, 2>())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);
}

}  // namespace outrider
