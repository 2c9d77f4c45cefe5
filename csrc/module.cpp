// The Python module, and bindings for the ops of ops.h.
#include "module.h"

#include "matrix_module.h"

namespace outrider {
namespace {

void make_cache(Cache* self, Array<uint8_t, 3> tiles, Format format, int head_size) {
  const Cache cache{tiles.data(), format, int(tiles.shape(1)), head_size};
  require((bits(format) >= 16 || format == Format::int8) && tiles.shape(2) == cache.tile_bytes(),
          "the tiles do not match the cache");
  new (self) Cache(cache);
}

int query_heads(const Rows& queries, const Cache& cache) {
  require(queries.shape(1) % (cache.heads * cache.head_size) == 0,
          "the query heads do not divide among the key heads");
  return queries.shape(1) / cache.head_size;
}

void embed(Program& program, Ints rows, Ints tokens, const Matrix& table, Rows out) {
  require_shape(out, tokens.size(), table.inputs);
  program.ops.emplace_back(Embed{rows.data(), tokens.data(), table, out.data()});
}

void take_rows(Program& program, Ints rows, Ints indices, Rows x, Rows out) {
  require_shape(out, indices.size(), x.shape(1));
  program.ops.emplace_back(
      TakeRows{rows.data(), indices.data(), x.data(), int(x.shape(1)), out.data()});
}

void place(Program& program, Ints rows, Rows x, OptionalNorm norm, size_t column, Rows out) {
  require(x.shape(0) == out.shape(0) && column + x.shape(1) <= out.shape(1),
          "the part does not fit");
  program.ops.emplace_back(Place{rows.data(), x.data(), int(x.shape(1)), to_norm(norm, x.shape(1)),
                                 out.data() + column, int(out.shape(1))});
}

void linear(Program& program, Ints rows, Rows x, OptionalNorm norm, const Matrix& weight,
            std::optional<Array<float, 1>> bias, std::optional<Rows> residual, Rows out) {
  require_shape(x, out.shape(0), weight.inputs);
  require_shape(out, x.shape(0), weight.all_outputs());
  if (bias) require(int(bias->size()) == weight.all_lanes(), "the bias is not padded");
  if (residual) require_shape(*residual, x.shape(0), weight.all_outputs());
  program.ops.emplace_back(Linear{rows.data(), x.data(), to_norm(norm, weight.inputs), weight,
                                  bias ? bias->data() : nullptr,
                                  residual ? residual->data() : nullptr, out.data()});
}

void rotate_and_store(Program& program, Ints rows, Rows qkv, OptionalNorm query_norm,
                      OptionalNorm key_norm, Rows rotations, Ints positions, Ints slots,
                      const Cache& cache, ShardFields shard, Rows out) {
  const int size = cache.head_size, rotary_size = rotations.shape(1);
  require_shape(qkv, out.shape(0), out.shape(1) + 2 * cache.heads * size);
  require(rotary_size <= size, "the rotations are wider than a head");
  program.ops.emplace_back(RotateAndStore{rows.data(), qkv.data(), query_heads(out, cache),
                                          to_norm(query_norm, size), to_norm(key_norm, size),
                                          rotations.data(), rotary_size, positions.data(),
                                          slots.data(), cache, out.data(), to_shard(shard)});
}

void attend(Program& program, Ints spans, Rows queries, const Cache& cache, Ints span_starts,
            Ints seats, Ints positions, Array<int32_t, 2> block_tables, int block_size,
            double scale, std::optional<int> window, ShardFields shard, Rows out,
            std::optional<Rows> log_mass) {
  require_shape(out, queries.shape(0), queries.shape(1));
  program.ops.emplace_back(
      Attend{spans.data(), queries.data(), query_heads(queries, cache), cache, span_starts.data(),
             seats.data(), positions.data(), block_tables.data(), int(block_tables.shape(1)),
             block_size, float(scale), window.value_or(INT32_MAX), out.data(), to_shard(shard),
             data_or_null(log_mass, out.size() / cache.head_size)});
}

void sample(Program& program, Rows logits, Array<uint8_t, 1> draws, Ints out) {
  require(draws.size() == logits.shape(0) * sizeof(Draw) && out.size() == logits.shape(0),
          "each row needs one draw and one token");
  program.ops.emplace_back(Sample{int(logits.shape(0)), int(logits.shape(1)), logits.data(),
                                  reinterpret_cast<const Draw*>(draws.data()), out.data()});
}

void log_sum_exp(Program& program, Rows x, Array<float, 1> out) {
  require(out.size() == x.shape(0), "each row needs one result");
  program.ops.emplace_back(LogSumExp{int(x.shape(0)), int(x.shape(1)), x.data(), out.data()});
}

void quantize(Program& program, Rows weights, Format format, int group, Array<uint8_t, 2> codes,
              Rows scales) {
  require(group > 0 && group % kTile == 0, "groups must be whole tiles");
  require_shape(weights, scales.shape(0), scales.shape(1) * group);
  require(codes.size() == weights.size(), "each weight needs one code");
  program.ops.emplace_back(Quantize{int(weights.shape(0)), int(weights.shape(1)), group, format,
                                    weights.data(), codes.data(), scales.data()});
}

void stream(Program& program, Array<uint8_t, 1> data) {
  program.ops.emplace_back(Stream{data.data(), data.size()});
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

  bind_matrix(m);
  nb::class_<Cache>(m, "Cache")
      .def("__init__", make_cache, exact("tiles"), "format"_a, "head_size"_a,
           nb::keep_alive<1, 2>())
      .def_ro("heads", &Cache::heads)
      .def_ro("head_size", &Cache::head_size);

  nb::class_<Program> program(m, "Program");
  program.def(nb::init<>());
  def_op(program, "embed", embed);
  def_op(program, "take_rows", take_rows);
  def_op(program, "place", place);
  def_op(program, "linear", linear);
  def_op(program, "rotate_and_store", rotate_and_store);
  def_op(program, "attend", attend);
  def_op(program, "sample", sample);
  def_op(program, "log_sum_exp", log_sum_exp);
  def_op(program, "quantize", quantize);
  def_op(program, "stream", stream);
  bind_sparse_ops(m, program);

  nb::class_<Executor>(m, "Executor")
      .def(nb::init<int, const std::string&>(), "threads"_a, "instruction_set"_a)
      .def("run", &Executor::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace outrider
