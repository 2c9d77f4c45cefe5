// The Python module, with the classes that describe weights and caches to the kernels.
#include "module.h"

namespace outrider {
namespace {

bool has_kernel(Format format, int group) {
  if (format == Format::int6) return group == 16;
  if (group == 16) return format == Format::int8;
  if (group == 64) return format == Format::int8 || format == Format::int4;
  return group == 32 || (group == 128 && format == Format::fp8);
}

void make_matrix(Matrix* self, Array<uint8_t, 3> blocks, Format format, int outputs, int inputs,
                 int group, Function function, bool gated, float limit, std::optional<Vector> bias,
                 bool has_offsets, std::optional<Ints> order, const Matrix* below) {
  require(has_kernel(format, group), "no kernel has this group size");
  require(!has_offsets || (format >= Format::int8 && format <= Format::int4),
          "only integers have offsets");
  require(!below || (below->inputs == inputs && !gated && !below->activation.gated),
          "the matrices do not stack");
  if (order) {
    const auto is_input = [&](int32_t i) { return 0 <= i && i < inputs; };
    require(int(order->size()) == inputs &&
                std::all_of(order->data(), order->data() + inputs, is_input),
            "the order does not match the inputs");
  }
  Matrix matrix{blocks.data(), format, outputs, inputs, group, {function, gated, limit}};
  matrix.bias = data_or_null(bias, 2 * matrix.panels() * kTile);
  matrix.has_offsets = has_offsets, matrix.order = data_or_null(order), matrix.below = below;
  const size_t scale_bytes = format == Format::fp8 ? 4 : bits(format) <= 8 ? 2 : 0;
  require(int(blocks.shape(0)) == 2 * matrix.panels() && int(blocks.shape(1)) == matrix.groups() &&
              blocks.shape(2) ==
                  kTile * (group * bits(format) / 8 + scale_bytes) + matrix.offset_bytes(),
          "the blocks do not match the matrix");
  new (self) Matrix(matrix);
}

void make_kv_storage(KVStorage* self, Array<uint8_t, 3> tiles, Format format, int head_size) {
  const KVStorage cache{tiles.data(), format, int(tiles.shape(1)), head_size};
  require((bits(format) >= 16 || format == Format::int8) && tiles.shape(2) == cache.tile_bytes(),
          "the tiles do not match the cache");
  new (self) KVStorage(cache);
}

void make_stack(Stack* self, std::vector<Matrix> matrices) {
  const auto shape = [](const Matrix& m) {
    return std::tie(m.format, m.outputs, m.inputs, m.group, m.activation);
  };
  require(!matrices.empty(), "a stack needs a matrix");
  for (const Matrix& each : matrices) {
    require(shape(each) == shape(matrices[0]),
            "a layer's experts differ in shape, format or activation");
    require(!each.below, "a stack cannot hold a matrix whose rows are in several formats");
  }
  new (self) Stack{std::move(matrices)};
}

void make_row_storage(RowStorage* self, Array<uint8_t, 2> rows, Format format, int width, int ratio,
                      int ring, int fresh, std::optional<Array<uint8_t, 2>> scales,
                      ShardFields shard) {
  require(rows.shape(1) == round_up(width, kTile) * bits(format) / 8 &&
              scales.has_value() == (format == Format::int8),
          "the rows do not match the cache");
  void* scale_bytes = data_or_null(scales, rows.shape(0) * ceil_div(width, kScaleGroup) * 2);
  new (self)
      RowStorage{rows.data(), format, width, ratio, ring, fresh, scale_bytes, to_shard(shard)};
}

class Executor {
 public:
  Executor(int threads, const std::string& instruction_set)
      : kernels_(kernels_for(instruction_set)), team_(std::max(1, threads)) {}

  void run(const Program& program) {
    team_.run([&](Worker& worker) {
      for (const Op& op : program.ops) kernels_(op, worker);
    });
  }

 private:
  Kernels kernels_;
  Team team_;
};

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine may be alive when the interpreter exits
  m.attr("TILE") = kTile;
  m.def("instruction_sets", instruction_sets);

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
  nb::enum_<Function>(m, "Function")
      .value("identity", Function::identity)
      .value("silu", Function::silu)
      .value("gelu", Function::gelu)
      .value("gelu_tanh", Function::gelu_tanh)
      .value("relu2", Function::relu2)
      .value("sigmoid", Function::sigmoid)
      .value("tanh", Function::tanh);
  nb::enum_<Scoring>(m, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrtsoftplus", Scoring::sqrtsoftplus);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, exact("blocks"), "format"_a, "outputs"_a, "inputs"_a, "group"_a,
           "function"_a, "gated"_a, "limit"_a, exact("bias").none(), "has_offsets"_a,
           exact("order").none(), "below"_a.none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 10>(),
           nb::keep_alive<1, 12>(), nb::keep_alive<1, 13>())
      .def_prop_ro("outputs", &Matrix::all_outputs)
      .def_ro("inputs", &Matrix::inputs);
  nb::class_<Stack>(m, "Stack").def("__init__", make_stack, nb::keep_alive<1, 2>());
  nb::class_<RowStorage>(m, "RowStorage")
      .def("__init__", make_row_storage, exact("rows"), "format"_a, "width"_a, "ratio"_a, "ring"_a,
           "fresh"_a, exact("scales").none(), "shard"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 8>());
  nb::class_<KVStorage>(m, "KVStorage")
      .def("__init__", make_kv_storage, exact("tiles"), "format"_a, "head_size"_a,
           nb::keep_alive<1, 2>())
      .def_ro("heads", &KVStorage::heads)
      .def_ro("head_size", &KVStorage::head_size);

  nb::class_<Program> program(m, "Program");
  bind_ops(program.def(nb::init<>()));

  nb::class_<Executor>(m, "Executor")
      .def(nb::init<int, const std::string&>(), "threads"_a, "instruction_set"_a)
      .def("run", &Executor::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace outrider
