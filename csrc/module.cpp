// The Python module. It checks each buffer's type and shape, so that the kernels need not.
//
// A program keeps addresses, not references. Its caller keeps the buffers alive, and the row
// counts and indices in them within bounds.
#include <unistd.h>
#include <exception>
#include <numeric>

#include "arguments.h"

namespace outrider {
namespace {

bool has_kernel(Format format, int group) {
  if (format == Format::superblock) return group == Superblock::kInputs;
  if (format == Format::int6 || format == Format::nvfp4) return group == 16;
  if (group == 16) return format == Format::int8;
  if (group == 64) return format == Format::int8 || format == Format::int4;
  return group == 32 || (group == 128 && format == Format::fp8);
}

void set_format(Matrix& matrix, const std::string& name,
                const std::optional<Array<uint32_t, 1>>& codebook) {
  const auto is_named = [&](const Superblock& each) { return each.name == name; };
  const auto* type = std::find_if(std::begin(kSuperblocks), std::end(kSuperblocks), is_named);
  const bool is_superblock = type != std::end(kSuperblocks);
  matrix.format = is_superblock ? Format::superblock : to_format(name);
  matrix.superblock = is_superblock ? type - kSuperblocks : 0;
  require(has_kernel(matrix.format, matrix.group), "no kernel has this group size");
  if (is_superblock ? type->has_levels() : matrix.format == Format::iq4_nl) {
    const size_t points = is_superblock && type->span > 1 ? 1 << type->bits : 0;
    require(codebook && codebook->size() == points / 2 + 4 + points,
            "the codebook does not match the format");
    const uint32_t* levels = codebook->data() + points / 2;
    matrix.codebook = {reinterpret_cast<const uint8_t*>(levels), levels + 4,
                       reinterpret_cast<const uint16_t*>(codebook->data())};
  }
}

// A half is [NUMA nodes, panels, blocks, bytes].
// `codebook` has the folded lattice, the 16 bytes of the levels, and then the lattice.
void make_matrix(Matrix* self, StridedBytes<4> first, StridedBytes<4> second,
                 std::optional<Vector> bias, std::optional<Vector> gains, std::optional<Ints> order,
                 std::optional<Array<uint32_t, 1>> codebook, std::string format, int outputs,
                 int inputs, int lead, int group, bool has_offsets, CurveFields curve,
                 std::optional<CurveFields> second_curve) {
  const bool gated = second_curve.has_value();
  Matrix matrix{{first.data(), second.data()},
                size_t(first.stride(1)),
                {},
                outputs,
                inputs,
                group,
                {to_curve(curve), gated, gated ? to_curve(*second_curve) : Curve{}}};
  set_format(matrix, format, codebook);
  matrix.bias = data_or_null(bias, 2 * matrix.panels() * kTile);
  matrix.gains = data_or_null(gains, 2 * matrix.panels() * kTile);
  matrix.has_offsets = has_offsets, matrix.order = field(order), matrix.lead = lead;
  if (order) {
    const auto is_input = [&](int32_t i) { return 0 <= i && i < inputs; };
    require(int(order->size()) == inputs &&
                std::all_of(order->data(), order->data() + inputs, is_input),
            "the order does not match the inputs");
  }
  if (first.shape(0) > 1) matrix.node_panels = first.shape(1), matrix.node_stride = first.stride(0);
  const auto holds = [&](const StridedBytes<4>& half, size_t panels) {
    const size_t nodes = half.shape(0), each = half.shape(1);
    const bool has_all = nodes == 1 ? each == panels
                                    : each == first.shape(1) && nodes * each >= panels &&
                                          half.stride(0) == first.stride(0);
    return nodes == first.shape(0) && has_all && int(half.shape(2)) == matrix.groups() &&
           half.shape(3) == matrix.block_bytes() && (panels == 0 || is_dense_from(half, 2)) &&
           (each <= 1 || half.stride(1) == first.stride(1));
  };
  const int panels = matrix.panels(), rest = gated ? panels : ceil_div(outputs, kTile) - panels;
  require(lead >= 0 && holds(first, panels) && holds(second, rest),
          "the blocks do not match the matrix");
  new (self) Matrix(matrix);
}

void make_kv_storage(KVStorage* self, Array<uint8_t, 3> tiles, std::string stored, int head_size) {
  const Format format = to_format(stored);
  const auto cache = make<KVStorage>(tiles, format, tiles.shape(1), head_size);
  require((bits(format) >= 16 || format == Format::int8) && tiles.shape(2) == cache.tile_bytes(),
          "the tiles do not match the cache");
  new (self) KVStorage(cache);
}

struct Stack {
  std::vector<Matrix> matrices;
};

void make_stack(Stack* self, std::vector<Matrix> matrices) {
  const auto shape = [](const Matrix& m) {
    return std::tie(m.format, m.superblock, m.outputs, m.inputs, m.lead, m.group, m.activation);
  };
  require(!matrices.empty(), "a stack needs a matrix");
  for (const Matrix& each : matrices) {
    require(shape(each) == shape(matrices[0]),
            "a layer's experts differ in shape, format or activation");
  }
  new (self) Stack{std::move(matrices)};
}

void make_row_storage(RowStorage* self, Bytes rows, std::string stored, int width, int ratio,
                      int ring, int fresh, std::optional<Bytes> scales, ShardFields shard) {
  const Format format = to_format(stored);
  require(rows.shape(1) == round_up(width, kTile) * bits(format) / 8 &&
              scales.has_value() == (format == Format::int8),
          "the rows do not match the cache");
  void* scale_bytes = data_or_null(scales, rows.shape(0) * ceil_div(width, kScaleGroup) * 2);
  new (self)
      RowStorage{rows.data(), format, width, ratio, ring, fresh, scale_bytes, to_shard(shard)};
}

Op embed(Ints rows, Ints tokens, const Matrix& table, Rows out) {
  require_shape(out, tokens.size(), table.inputs);
  require(!table.activation.gated, "embed needs a plain matrix");
  return make<Embed>(rows, tokens, table, out);
}

Op take_rows(Ints rows, Ints indices, Rows x, Rows out) {
  require_shape(out, indices.size(), x.shape(1));
  const int width = x.shape(1);
  return make<Place>(rows, nullptr, 1, width, x, width, Norm{}, nullptr, Rotation{}, nullptr, out,
                     width, indices);
}

Op place(Ints rows, std::optional<Ints> positions, int heads, Rows x, int start, int width,
         OptionalNorm norm, std::optional<Vector> bias, OptionalRotation rotation,
         std::optional<Vector> gains, int out_start, Rows out) {
  const int x_stride = x.shape(1) / heads, out_stride = out.shape(1) / heads;
  require_shape(x, out.shape(0), x_stride * heads);
  require(start + width <= x_stride && out_start + width <= out_stride, "the part does not fit");
  return make<Place>(rows, positions, heads, width, x.data() + start, x_stride,
                     to_norm(norm, width), data_or_null(bias, width), to_rotation(rotation, width),
                     gains, out.data() + out_start, out_stride);
}

Op elementwise(Ints rows, Rows x, std::string function, double inner, double outer,
               std::optional<Rows> factors, std::optional<Rows> addend, Rows out) {
  const size_t per_row = factors ? factors->shape(1) : 1;
  require_shape(out, x.shape(0), x.shape(1));
  require(per_row > 0 && x.shape(1) % per_row == 0, "the factors do not divide the row");
  return make<Elementwise>(rows, x, x.shape(1), to_function(function), inner, outer,
                           data_or_null(factors, x.shape(0) * per_row), x.shape(1) / per_row,
                           data_or_null(addend, x.size()), out);
}

Op linear(Ints rows, Rows x, OptionalNorm norm, const Matrix& weight, double scale,
          std::optional<Rows> residual, Rows out) {
  require_shape(x, out.shape(0), weight.inputs);
  require_shape(out, x.shape(0), weight.outputs);
  if (residual) require_shape(*residual, x.shape(0), weight.outputs);
  return make<Linear>(rows, x, to_norm(norm, weight.inputs), weight, scale, residual, out);
}

Op rotate_and_store(Ints rows, Rows qkv, OptionalNorm query_norm, OptionalNorm key_norm,
                    OptionalRotation rotation, Ints positions, Ints kv_slots,
                    const KVStorage& cache, ShardFields shard, Rows out) {
  const int size = cache.head_size;
  require_shape(qkv, out.shape(0), out.shape(1) + 2 * cache.heads * size);
  return make<RotateAndStore>(rows, qkv, query_heads(out, cache), to_norm(query_norm, size),
                              to_norm(key_norm, size), to_rotation(rotation, size), positions,
                              kv_slots, cache, out, to_shard(shard));
}

Op attend(LayoutBuffers layout, Rows queries, const KVStorage& cache, SoftmaxFields softmax,
          ShardFields shard, Rows out, std::optional<Rows> log_sum_exp) {
  const int heads = query_heads(queries, cache);
  require_shape(out, queries.shape(0), queries.shape(1));
  return make<Attend>(layout, queries, heads, cache, to_softmax(softmax, heads), out,
                      to_shard(shard), data_or_null(log_sum_exp, out.shape(0) * heads));
}

Op route(Ints rows, Ints tokens, Rows logits, std::string scoring, int groups, int groups_kept,
         int ranked_by, bool normalize, double scale, std::optional<Vector> bias,
         std::optional<Rows> table, std::optional<Vector> gains, Rows choices, Rows weights) {
  const int experts = logits.shape(1), chosen = choices.shape(1);
  require_shape(weights, logits.shape(0), chosen);
  require(chosen <= experts && experts % groups == 0 && groups_kept <= groups &&
              (groups == 1 || ranked_by <= experts / groups),
          "the experts do not divide as the routing asks");
  return make<Route>(rows, tokens, logits, experts, chosen,
                     named<Scoring>(scoring, {"softmax", "sigmoid", "sqrtsoftplus"}), groups,
                     groups_kept, ranked_by, normalize, scale, data_or_null(bias, experts), table,
                     choices, weights, data_or_null(gains, experts));
}

Op routed_linear(Ints rows, Rows x, const Stack& stack, std::optional<Rows> choices, int first,
                 Rows out) {
  const Matrix& shape = stack.matrices[0];
  const int chosen = choices ? choices->shape(1) : stack.matrices.size();
  const bool shared_input = int(x.shape(1)) == shape.inputs;
  require_shape(x, out.shape(0), shape.inputs * (shared_input ? 1 : chosen));
  require_shape(out, x.shape(0), shape.outputs * chosen);
  return make<RoutedLinear>(rows, x, shared_input, &stack.matrices,
                            data_or_null(choices, x.shape(0) * chosen), chosen, out, first);
}

Op combine(Ints rows, Rows x, std::optional<Rows> weights, std::optional<Rows> residual, Rows out) {
  const int width = out.shape(1), parts = x.shape(1) / width;
  require_shape(x, out.shape(0), parts * width);
  return make<Combine>(rows, x, parts, width, data_or_null(weights, x.shape(0) * parts),
                       data_or_null(residual, out.size()), out);
}

Op store_rows(LayoutBuffers layout, Rows x, const RowStorage& cache) {
  require(int(x.shape(1)) == cache.width && cache.ratio == 1, "the rows do not match the cache");
  return make<StoreRows>(layout, x, cache);
}

Op keep_rows(LayoutBuffers layout, const RowStorage& cache, std::optional<Rows> x) {
  require(cache.ring > 0, "only a ring keeps rows");
  return make<KeepRows>(layout, cache, x ? to_history(*x, cache).x : nullptr);
}

Op convolve(LayoutBuffers layout, Rows x, const RowStorage& ring, ConvolutionFields convolution,
            Rows out) {
  require_shape(out, x.shape(0), x.shape(1));
  return make<Convolve>(layout, to_history(x, ring), to_convolution(convolution, x.shape(1)), out);
}

Op recur(LayoutBuffers layout, Ints bases, Ints settled, Rows x, const RowStorage& ring,
         ConvolutionFields convolution, RecurrenceFields rule, Array<float, 4> states, Rows out) {
  const auto& [key_heads, key_size, value_size, first, run, rates, bias, floor, skip] = rule;
  const int heads = rates.size(), decays = bias.size() / heads;
  const int channels = 2 * key_heads * key_size + heads * value_size;
  require(int(bias.size()) == heads || int(bias.size()) == heads * key_size,
          "there must be a decay for each head or each key channel");
  require(!skip || decays == 1, "Mamba-2 has one decay for each head");
  require(int(states.shape(1)) == heads && int(states.shape(2)) == key_size &&
              int(states.shape(3)) == round_up(value_size, kTile),
          "the states do not match the heads");
  require_shape(x, out.shape(0), channels + bias.size() + (skip ? 0 : heads));
  require_shape(out, x.shape(0), heads * value_size);
  return make<Recur>(layout, bases, settled, to_history(x, ring),
                     to_convolution(convolution, channels), key_heads, key_size, value_size, first,
                     run, rates, bias, floor.value_or(0), data_or_null(skip, heads), heads, decays,
                     states, out);
}

Op compress(LayoutBuffers layout, const RowStorage& states, Rows position_bias, OptionalNorm norm,
            OptionalRotation rotation, const RowStorage& entries) {
  require_shape(position_bias, entries.ratio, states.width / 2);
  require(states.format == Format::float32 &&
              (states.width == 2 * entries.width || states.width == 4 * entries.width),
          "the states do not match the entries");
  return make<Compress>(layout, states, position_bias, to_norm(norm, entries.width),
                        to_rotation(rotation, entries.width), entries);
}

Op select_top(LayoutBuffers layout, Rows queries, std::optional<Rows> weights,
              const RowStorage& keys, int block, Rows out) {
  const int heads = queries.shape(1) / keys.width;
  require_shape(queries, out.shape(0), heads * keys.width);
  require(keys.shard.size == 1, "an indexer must see all its keys");
  require(block == 0 || (block > 0 && heads == 1 && keys.ratio == 1), "blocks take one head");
  return make<SelectTop>(layout, queries, data_or_null(weights, out.shape(0) * heads), heads, keys,
                         out.shape(1), out, block);
}

Op ungroup(Ints rows, Rows selected, Ints positions, int ratio, bool own_apart, Rows out) {
  require_shape(out, selected.shape(0), (selected.shape(1) + 1) * ratio - !own_apart);
  return make<Ungroup>(rows, positions, selected, selected.shape(1), ratio, out, own_apart);
}

Op attend_rows(LayoutBuffers layout, Rows queries, SoftmaxFields softmax,
               std::optional<RowStorage> recent, std::optional<RowStorage> entries,
               std::optional<Rows> selected, Rows out, std::optional<Rows> log_sum_exp) {
  require(recent || entries, "there is nothing to attend to");
  const int width = recent ? recent->width : entries->width, heads = queries.shape(1) / width;
  require_shape(queries, out.shape(0), heads * width);
  require(out.shape(1) <= queries.shape(1) && (!entries || entries->width == width),
          "the rows differ in width");
  return make<AttendRows>(
      layout, queries, heads, width, out.shape(1) / heads, to_softmax(softmax, heads),
      recent.value_or(RowStorage{}), entries.value_or(RowStorage{}), selected,
      selected ? int(selected->shape(1)) : 0, out, data_or_null(log_sum_exp, out.shape(0) * heads));
}

Op hyper_gates(Ints rows, MixFields mix, Rows out) {
  return make<HyperGates>(rows, to_mix(mix, out.shape(1)), out);
}

Op hyper_merge(Ints rows, Rows streams, Rows update, MixFields mix, int iterations, Rows out) {
  const int width = update.shape(1), n = streams.shape(1) / width;
  require_shape(std::get<0>(mix), streams.shape(0), 2 * n + n * n);
  require_shape(out, streams.shape(0), n * width);
  return make<HyperMerge>(rows, to_mix(mix, n), iterations, width, streams, update, out);
}

Op sample(Rows logits, Array<uint8_t, 1> draws, Ints out) {
  require(draws.size() == logits.shape(0) * sizeof(Draw) && out.size() == logits.shape(0),
          "each row needs one draw and one token");
  return make<Sample>(logits.shape(0), logits.shape(1), logits,
                      reinterpret_cast<const Draw*>(draws.data()), out);
}

Op log_sum_exp(Rows x, Vector out) {
  require(out.size() == x.shape(0), "each row needs one result");
  return make<LogSumExp>(x.shape(0), x.shape(1), x, out);
}

Op quantize(StridedBytes<2> weights, std::string stored, std::string format, int group, Bytes codes,
            Array<uint16_t, 2> scales) {
  const int rows = weights.shape(0), inputs = weights.shape(1) * 8 / bits(to_format(stored));
  require(group > 0 && group % kTile == 0, "groups must be whole tiles");
  require(is_dense_from(weights, 1) && scales.size() == size_t(rows) * ceil_div(inputs, group) &&
              codes.size() == scales.size() * group,
          "each weight needs a code, and each group a scale");
  return Quantize{rows,
                  inputs,
                  group,
                  to_format(format),
                  to_format(stored),
                  weights.data(),
                  size_t(weights.stride(0)),
                  codes.data(),
                  scales.data()};
}

Op interleave(std::vector<StridedBytes<3>> sections, Array<uint32_t, 2> moves,
              Array<uint32_t, 1> flips, Ints items, Array<uint8_t, 3> out) {
  require(!sections.empty() && moves.shape(1) * 4 == sizeof(Move), "there is nothing to move");
  const auto* first_move = reinterpret_cast<const Move*>(moves.data());
  Interleave op{int(sections[0].shape(0)),
                int(out.shape(1)),
                {},
                {first_move, first_move + moves.shape(0)},
                {flips.data(), flips.data() + flips.size()},
                {items.data(), items.data() + items.size()},
                out.data()};
  uint32_t words = 0;
  for (const auto& each : sections) {
    require(
        int(each.shape(0)) == op.rows && each.shape(1) == out.shape(1) && is_dense_from(each, 2),
        "the sections do not match the panels");
    op.sections.push_back(
        {each.data(), size_t(each.stride(0)), size_t(each.stride(1)), int(each.shape(2))});
    words += ceil_div(each.shape(2), 4);
  }
  const size_t bytes = std::accumulate(op.items.begin(), op.items.end(), 0);
  const auto has_source = [&](const Move& move) { return move.source < words; };
  require(int(out.shape(0)) == ceil_div(op.rows, kTile) && out.shape(2) == kTile * bytes &&
              bytes <= 4 * flips.size() &&
              std::all_of(op.moves.begin(), op.moves.end(), has_source),
          "the moves do not match the blocks");
  return op;
}

Op stream(Array<uint8_t, 1> data) { return Stream{data.data(), data.size()}; }

struct Program {
  std::vector<Op> ops;
};

// Forbids conversion, which would leave an op with the address of a temporary copy.
template <class>
const auto exact = nb::arg().noconvert().none();

template <class Type, class... Arguments>
auto def_class(nb::module_& m, const char* name, void (*init)(Type*, Arguments...),
               auto... extras) {
  return nb::class_<Type>(m, name).def("__init__", init, exact<Arguments>..., extras...);
}

template <class... Arguments>
void def_op(nb::class_<Program>& program, const char* name, Op (*make_op)(Arguments...)) {
  const auto append = [=](Program& self, Arguments... given) {
    self.ops.push_back(make_op(given...));
  };
  program.def(name, append, exact<Arguments>...);
}

class Executor {
 public:
  Executor(int threads, const std::string& instruction_set, const std::vector<Cpus>& nodes)
      : kernels_(kernels_for(instruction_set)), team_(std::max(1, threads), nodes) {}

  void run(const Program& program) {
    team_.run(program.ops.size(),
              [&](size_t op, Worker& worker) { kernels_(program.ops[op], worker); });
  }

 private:
  Kernels kernels_;
  Team team_;
};

// Python before 3.14 ends a daemon thread that wakes during exit by unwinding its stack, which is
// fatal inside PyTorch or gloo. Such a thread now waits for the process to end, as in later
// versions.
void park_threads_that_wake_during_exit() {
  static const std::terminate_handler usual = std::set_terminate([] {
    while (!Py_IsInitialized() && gettid() != getpid()) pause();
    usual();
  });
}

}  // namespace

NB_MODULE(_native, m) {
  park_threads_that_wake_during_exit();
  nb::set_leak_warnings(false);  // an engine may be alive when the interpreter exits
  m.attr("TILE") = kTile;
  m.def("instruction_sets", instruction_sets);
  m.def("trial", [](const std::string& name, const std::string& trusted) {
    return trial(kernels_for(name), kernels_for(trusted));
  });

  // A matrix keeps its arrays alive. Python keeps a cache's memory.
  def_class(m, "Matrix", make_matrix, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
            nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>(),
            nb::keep_alive<1, 7>())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);
  def_class(m, "Stack", make_stack, nb::keep_alive<1, 2>());
  def_class(m, "KVStorage", make_kv_storage);
  def_class(m, "RowStorage", make_row_storage);

  nb::class_<Program> program(m, "Program");
  program.def(nb::init<>());
  def_op(program, "embed", embed);
  def_op(program, "take_rows", take_rows);
  def_op(program, "place", place);
  def_op(program, "elementwise", elementwise);
  def_op(program, "linear", linear);
  def_op(program, "rotate_and_store", rotate_and_store);
  def_op(program, "attend", attend);
  def_op(program, "route", route);
  def_op(program, "routed_linear", routed_linear);
  def_op(program, "combine", combine);
  def_op(program, "store_rows", store_rows);
  def_op(program, "keep_rows", keep_rows);
  def_op(program, "convolve", convolve);
  def_op(program, "recur", recur);
  def_op(program, "compress", compress);
  def_op(program, "select_top", select_top);
  def_op(program, "ungroup", ungroup);
  def_op(program, "attend_rows", attend_rows);
  def_op(program, "hyper_gates", hyper_gates);
  def_op(program, "hyper_merge", hyper_merge);
  def_op(program, "sample", sample);
  def_op(program, "log_sum_exp", log_sum_exp);
  def_op(program, "quantize", quantize);
  def_op(program, "interleave", interleave);
  def_op(program, "stream", stream);

  nb::class_<Executor>(m, "Executor")
      .def(nb::init<int, const std::string&, const std::vector<Cpus>&>())
      .def("run", &Executor::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace outrider
