// Bindings for the ops of sparse_ops.h.
#include "module.h"

namespace outrider {
namespace {

using Vector = Array<float, 1>;
// The row counters for tokens and spans, then Batch's fields.
using LayoutBuffers = std::tuple<Ints, Ints, Ints, Ints, Ints, Array<int32_t, 2>, int>;
using OptionalRotation = std::optional<std::tuple<Rows, int, bool, bool>>;

struct Stack {
  std::vector<Matrix> matrices;
};

Layout to_layout(const LayoutBuffers& buffers) {
  const auto& [rows, spans, starts, seats, positions, tables, block_size] = buffers;
  return {rows.data(),      spans.data(),  starts.data(),        seats.data(),
          positions.data(), tables.data(), int(tables.shape(1)), block_size};
}

Rotation to_rotation(const OptionalRotation& rotation, size_t width) {
  if (!rotation) return {};
  const auto& [table, offset, interleaved, inverse] = *rotation;
  require(offset >= 0 && offset + table.shape(1) <= width, "the rotation does not fit the head");
  return {table.data(), int(table.shape(1)), offset, interleaved, inverse};
}

HyperMix to_mix(Rows mix, Vector base, Vector scale, int streams, double epsilon) {
  require(base.size() == mix.shape(1) && int(base.size()) >= streams,
          "the mix has the wrong width");
  return {mix.data(), base.data(), scale.data(), int(mix.shape(1)), streams, float(epsilon)};
}

void make_stack(Stack* self, std::vector<Matrix> matrices) {
  const auto shape = [](const Matrix& m) {
    return std::tie(m.format, m.outputs, m.inputs, m.group, m.gated);
  };
  require(!matrices.empty(), "a stack needs a matrix");
  for (const Matrix& each : matrices) {
    require(shape(each) == shape(matrices[0]), "a layer's experts differ in shape or format");
  }
  new (self) Stack{std::move(matrices)};
}

void make_row_cache(RowCache* self, Array<uint8_t, 2> rows, Format format, int width, int ratio,
                    int ring, int fresh, std::optional<Array<uint8_t, 2>> scales,
                    ShardFields shard) {
  require(rows.shape(1) == round_up(width, kTile) * bits(format) / 8 &&
              scales.has_value() == (format == Format::int8),
          "the rows do not match the cache");
  void* scale_bytes = data_or_null(scales, rows.shape(0) * ceil_div(width, kScaleGroup) * 2);
  new (self) RowCache{rows.data(), format, width, ratio, ring, fresh, scale_bytes, to_shard(shard)};
}

void place_heads(Program& program, Ints rows, Ints positions, int heads, Rows x, int start,
                 int width, OptionalNorm norm, std::optional<Vector> bias,
                 OptionalRotation rotation, std::optional<Vector> gains, int out_start, Rows out) {
  const int x_stride = x.shape(1) / heads, out_stride = out.shape(1) / heads;
  require_shape(x, out.shape(0), x_stride * heads);
  require(start + width <= x_stride && out_start + width <= out_stride, "the part does not fit");
  program.ops.emplace_back(PlaceHeads{rows.data(), positions.data(), heads, width, x.data() + start,
                                      x_stride, to_norm(norm, width), data_or_null(bias, width),
                                      to_rotation(rotation, width), gains ? gains->data() : nullptr,
                                      out.data() + out_start, out_stride});
}

void route(Program& program, Ints rows, Ints tokens, Rows logits, Scoring scoring, int groups,
           int groups_kept, int ranked_by, bool normalize, double scale, std::optional<Vector> bias,
           std::optional<Rows> table, Rows choices, Rows weights) {
  const int experts = logits.shape(1), chosen = choices.shape(1);
  require_shape(weights, logits.shape(0), chosen);
  require(chosen <= experts && experts % groups == 0 && groups_kept <= groups &&
              (groups == 1 || ranked_by <= experts / groups),
          "the experts do not divide as the routing asks");
  program.ops.emplace_back(Route{rows.data(), tokens.data(), logits.data(), experts, chosen,
                                 scoring, groups, groups_kept, ranked_by, normalize, float(scale),
                                 data_or_null(bias, experts), table ? table->data() : nullptr,
                                 choices.data(), weights.data()});
}

void routed_linear(Program& program, Ints rows, Rows x, const Stack& stack,
                   std::optional<Rows> choices, double limit, Rows out) {
  const Matrix& shape = stack.matrices[0];
  const int slots = choices ? choices->shape(1) : stack.matrices.size();
  const bool shared_input = int(x.shape(1)) == shape.inputs;
  require_shape(x, out.shape(0), shape.inputs * (shared_input ? 1 : slots));
  require_shape(out, x.shape(0), shape.outputs * slots);
  program.ops.emplace_back(RoutedLinear{rows.data(), x.data(), shared_input, &stack.matrices,
                                        data_or_null(choices, x.shape(0) * slots), slots,
                                        float(limit), out.data()});
}

void combine(Program& program, Ints rows, Rows x, std::optional<Rows> weights,
             std::optional<Rows> residual, Rows out) {
  const int width = out.shape(1), slots = x.shape(1) / width;
  require_shape(x, out.shape(0), slots * width);
  program.ops.emplace_back(Combine{rows.data(), x.data(), slots, width,
                                   data_or_null(weights, x.shape(0) * slots),
                                   data_or_null(residual, out.size()), out.data()});
}

void store_rows(Program& program, LayoutBuffers layout, Rows x, const RowCache& cache) {
  require(int(x.shape(1)) == cache.width && cache.ratio == 1, "the rows do not match the cache");
  program.ops.emplace_back(StoreRows{to_layout(layout), x.data(), cache});
}

void keep_rows(Program& program, LayoutBuffers layout, const RowCache& cache) {
  require(cache.ring > 0, "only a ring has fresh rows to keep");
  program.ops.emplace_back(KeepRows{to_layout(layout), cache});
}

void compress(Program& program, LayoutBuffers layout, const RowCache& states, Rows position_bias,
              OptionalNorm norm, OptionalRotation rotation, const RowCache& entries) {
  require_shape(position_bias, entries.ratio, states.width / 2);
  require(states.format == Format::float32 &&
              (states.width == 2 * entries.width || states.width == 4 * entries.width),
          "the states do not match the entries");
  program.ops.emplace_back(Compress{to_layout(layout), states, position_bias.data(),
                                    to_norm(norm, entries.width),
                                    to_rotation(rotation, entries.width), entries});
}

void select_top(Program& program, LayoutBuffers layout, Rows queries, Rows weights,
                const RowCache& keys, Rows out) {
  require_shape(queries, out.shape(0), weights.shape(1) * keys.width);
  require(keys.shard.size == 1, "an indexer must see all its keys");
  program.ops.emplace_back(SelectTop{to_layout(layout), queries.data(), weights.data(),
                                     int(weights.shape(1)), keys, int(out.shape(1)), out.data()});
}

void attend_rows(Program& program, LayoutBuffers layout, Rows queries, double scale,
                 std::optional<RowCache> recent, int window, std::optional<RowCache> entries,
                 std::optional<Rows> selected, std::optional<Vector> sinks, Rows out,
                 std::optional<Rows> log_mass) {
  require(recent || entries, "there is nothing to attend to");
  const int width = recent ? recent->width : entries->width, heads = queries.shape(1) / width;
  require_shape(queries, out.shape(0), heads * width);
  require(out.shape(1) <= queries.shape(1) && (!entries || entries->width == width),
          "the rows differ in width");
  program.ops.emplace_back(AttendRows{
      to_layout(layout), queries.data(), heads, width, int(out.shape(1)) / heads, float(scale),
      recent.value_or(RowCache{}), window, entries.value_or(RowCache{}),
      selected ? selected->data() : nullptr, selected ? int(selected->shape(1)) : 0,
      data_or_null(sinks, heads), out.data(), data_or_null(log_mass, out.shape(0) * heads)});
}

void hyper_gates(Program& program, Ints rows, Rows mix, Vector base, Vector scale, double epsilon,
                 Rows out) {
  const HyperMix checked = to_mix(mix, base, scale, out.shape(1), epsilon);
  program.ops.emplace_back(HyperGates{rows.data(), checked, out.data()});
}

void hyper_merge(Program& program, Ints rows, Rows streams, Rows update, Rows mix, Vector base,
                 Vector scale, double epsilon, int iterations, Rows out) {
  const int width = update.shape(1), n = streams.shape(1) / width;
  require_shape(mix, streams.shape(0), 2 * n + n * n);
  require_shape(out, streams.shape(0), n * width);
  program.ops.emplace_back(HyperMerge{rows.data(), to_mix(mix, base, scale, n, epsilon), iterations,
                                      width, streams.data(), update.data(), out.data()});
}

}  // namespace

void bind_sparse_ops(nb::module_& m, nb::class_<Program>& program) {
  nb::enum_<Scoring>(m, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid)
      .value("sqrtsoftplus", Scoring::sqrtsoftplus);
  nb::class_<Stack>(m, "Stack").def("__init__", make_stack, nb::keep_alive<1, 2>());
  nb::class_<RowCache>(m, "RowCache")
      .def("__init__", make_row_cache, exact("rows"), "format"_a, "width"_a, "ratio"_a, "ring"_a,
           "fresh"_a, exact("scales").none(), "shard"_a, nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 8>());

  def_op(program, "place_heads", place_heads);
  def_op(program, "route", route);
  def_op(program, "routed_linear", routed_linear);
  def_op(program, "combine", combine);
  def_op(program, "store_rows", store_rows);
  def_op(program, "keep_rows", keep_rows);
  def_op(program, "compress", compress);
  def_op(program, "select_top", select_top);
  def_op(program, "attend_rows", attend_rows);
  def_op(program, "hyper_gates", hyper_gates);
  def_op(program, "hyper_merge", hyper_merge);
}

}  // namespace outrider
