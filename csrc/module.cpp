// The Python module: checks buffers at the door and turns them into ops.
//
// A program keeps addresses, not references. Its caller keeps the buffers alive, and the row
// counts and indices in them within bounds.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "ops.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace outrider {
namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<int32_t, 1>;
using Rows = Array<float, 2>;
using OptionalNorm = std::optional<std::pair<Array<float, 1>, double>>;

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

void require_shape(const Rows& array, size_t rows, size_t width) {
  require(array.shape(0) == rows && array.shape(1) == width, "a buffer has the wrong shape");
}

Norm to_norm(const OptionalNorm& norm, size_t width) {
  if (!norm) return {nullptr, 0};
  require(norm->first.size() == width, "a norm has the wrong width");
  return {norm->first.data(), float(norm->second)};
}

size_t bits(Format format) {
  return format == Format::float32 ? 32
         : format == Format::int8  ? 8
         : format == Format::int4  ? 4
                                   : 16;
}

void make_matrix(Matrix* self, Array<uint8_t, 3> blocks, Format format, int outputs, int inputs,
                 int group, bool gated) {
  require(group == 32 || (group == 64 && format == Format::int8), "no kernel has this group size");
  const Matrix matrix{blocks.data(), format, outputs, inputs, group, gated};
  const size_t scale_bytes = bits(format) <= 8 ? 2 : 0;
  require(int(blocks.shape(0)) == 2 * matrix.panels() && int(blocks.shape(1)) == matrix.groups() &&
              blocks.shape(2) == kTile * (group * bits(format) / 8 + scale_bytes),
          "the blocks do not match the matrix");
  new (self) Matrix(matrix);
}

void make_cache(Cache* self, Array<uint8_t, 3> tiles, Format format, int head_size) {
  const Cache cache{tiles.data(), format, int(tiles.shape(1)), head_size};
  require(bits(format) >= 16 &&
              tiles.shape(2) == 2 * kTile * cache.padded_head_size() * bits(format) / 8,
          "the tiles do not match the cache");
  new (self) Cache(cache);
}

struct Program {
  std::vector<Op> ops;

  void embed(Ints rows, Ints tokens, const Matrix& table, Rows out) {
    require_shape(out, tokens.size(), table.inputs);
    ops.emplace_back(Embed{rows.data(), tokens.data(), table, out.data()});
  }

  void take_rows(Ints rows, Ints indices, Rows x, Rows out) {
    require_shape(out, indices.size(), x.shape(1));
    ops.emplace_back(TakeRows{rows.data(), indices.data(), x.data(), int(x.shape(1)), out.data()});
  }

  void place(Ints rows, Rows x, OptionalNorm norm, size_t column, Rows out) {
    require(x.shape(0) == out.shape(0) && column + x.shape(1) <= out.shape(1),
            "the part does not fit");
    ops.emplace_back(Place{rows.data(), x.data(), int(x.shape(1)), to_norm(norm, x.shape(1)),
                           out.data() + column, int(out.shape(1))});
  }

  void linear(Ints rows, Rows x, OptionalNorm norm, const Matrix& weight,
              std::optional<Array<float, 1>> bias, std::optional<Rows> residual, Rows out) {
    require_shape(x, out.shape(0), weight.inputs);
    require_shape(out, x.shape(0), weight.outputs);
    if (bias) require(int(bias->size()) == 2 * weight.panels() * kTile, "the bias is not padded");
    if (residual) require_shape(*residual, x.shape(0), weight.outputs);
    ops.emplace_back(Linear{rows.data(), x.data(), to_norm(norm, weight.inputs), weight,
                            bias ? bias->data() : nullptr, residual ? residual->data() : nullptr,
                            out.data()});
  }

  void rotate_and_store(Ints rows, Rows qkv, OptionalNorm query_norm, OptionalNorm key_norm,
                        Rows rotations, Ints positions, Ints slots, const Cache& cache, Rows out) {
    const int size = cache.head_size, rotary_size = rotations.shape(1);
    require_shape(qkv, out.shape(0), out.shape(1) + 2 * cache.heads * size);
    require(rotary_size <= size, "the rotations are wider than a head");
    ops.emplace_back(RotateAndStore{rows.data(), qkv.data(), query_heads(out, cache),
                                    to_norm(query_norm, size), to_norm(key_norm, size),
                                    rotations.data(), rotary_size, positions.data(), slots.data(),
                                    cache, out.data()});
  }

  void attend(Ints spans, Rows queries, const Cache& cache, Ints span_starts, Ints seats,
              Ints positions, Array<int32_t, 2> block_tables, int block_size, float scale,
              std::optional<int> window, Rows out) {
    require_shape(out, queries.shape(0), queries.shape(1));
    ops.emplace_back(Attend{spans.data(), queries.data(), query_heads(queries, cache), cache,
                            span_starts.data(), seats.data(), positions.data(), block_tables.data(),
                            int(block_tables.shape(1)), block_size, scale,
                            window.value_or(INT32_MAX), out.data()});
  }

  void sample(Rows logits, Array<uint8_t, 1> draws, Ints out) {
    require(draws.size() == logits.shape(0) * sizeof(Draw) && out.size() == logits.shape(0),
            "each row needs one draw and one token");
    ops.emplace_back(Sample{int(logits.shape(0)), int(logits.shape(1)), logits.data(),
                            reinterpret_cast<const Draw*>(draws.data()), out.data()});
  }

  void log_sum_exp(Rows x, Array<float, 1> out) {
    require(out.size() == x.shape(0), "each row needs one result");
    ops.emplace_back(LogSumExp{int(x.shape(0)), int(x.shape(1)), x.data(), out.data()});
  }

  void quantize(Rows weights, Format format, int group, Array<uint8_t, 2> codes, Rows scales) {
    require(group > 0 && group % kTile == 0, "groups must be whole tiles");
    require_shape(weights, scales.shape(0), scales.shape(1) * group);
    require(codes.size() == weights.size(), "each weight needs one code");
    ops.emplace_back(Quantize{int(weights.shape(0)), int(weights.shape(1)), group, format,
                              weights.data(), codes.data(), scales.data()});
  }

  void stream(Array<uint8_t, 1> data) { ops.emplace_back(Stream{data.data(), data.size()}); }

  static int query_heads(const Rows& queries, const Cache& cache) {
    require(queries.shape(1) % (cache.heads * cache.head_size) == 0,
            "the query heads do not divide among the key heads");
    return queries.shape(1) / cache.head_size;
  }
};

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

// Without this, nanobind would hand an op a temporary copy of a buffer of the wrong type.
auto exact(const char* name) { return nb::arg(name).noconvert(); }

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
      .value("int4", Format::int4);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, exact("blocks"), "format"_a, "outputs"_a, "inputs"_a, "group"_a,
           "gated"_a, nb::keep_alive<1, 2>())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);

  nb::class_<Cache>(m, "Cache")
      .def("__init__", make_cache, exact("tiles"), "format"_a, "head_size"_a,
           nb::keep_alive<1, 2>())
      .def_ro("heads", &Cache::heads)
      .def_ro("head_size", &Cache::head_size);

  nb::class_<Program>(m, "Program")
      .def(nb::init<>())
      .def("embed", &Program::embed, exact("rows"), exact("tokens"), "table"_a, exact("out"))
      .def("take_rows", &Program::take_rows, exact("rows"), exact("indices"), exact("x"),
           exact("out"))
      .def("place", &Program::place, exact("rows"), exact("x"), exact("norm").none(), "column"_a,
           exact("out"))
      .def("linear", &Program::linear, exact("rows"), exact("x"), exact("norm").none(), "weight"_a,
           exact("bias").none(), exact("residual").none(), exact("out"))
      .def("rotate_and_store", &Program::rotate_and_store, exact("rows"), exact("qkv"),
           exact("query_norm").none(), exact("key_norm").none(), exact("rotations"),
           exact("positions"), exact("slots"), "cache"_a, exact("out"))
      .def("attend", &Program::attend, exact("spans"), exact("queries"), "cache"_a,
           exact("span_starts"), exact("seats"), exact("positions"), exact("block_tables"),
           "block_size"_a, "scale"_a, "window"_a.none(), exact("out"))
      .def("sample", &Program::sample, exact("logits"), exact("draws"), exact("out"))
      .def("log_sum_exp", &Program::log_sum_exp, exact("x"), exact("out"))
      .def("quantize", &Program::quantize, exact("weights"), "format"_a, "group"_a, exact("codes"),
           exact("scales"))
      .def("stream", &Program::stream, exact("data"));

  nb::class_<Executor>(m, "Executor")
      .def(nb::init<int, const std::string&>(), "threads"_a, "instruction_set"_a)
      .def("run", &Executor::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace outrider
