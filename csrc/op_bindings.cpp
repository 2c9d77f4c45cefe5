// Makes each op of ops.h a method of the Python class Program.
#include "module.h"

namespace outrider {
namespace {

using OptionalNorm = std::optional<std::pair<Vector, double>>;
// The row counters for tokens and spans, then Batch's fields.
using LayoutBuffers = std::tuple<Ints, Ints, Ints, Ints, Ints, Array<int32_t, 2>, int>;
using RotationFields = std::tuple<Rows, int, bool, bool>;
using OptionalRotation = std::optional<RotationFields>;
using SoftmaxFields = std::tuple<double, std::optional<int>, std::optional<Vector>, double>;

void require_shape(const Rows& array, size_t rows, size_t width) {
  require(array.shape(0) == rows && array.shape(1) == width, "a buffer has the wrong shape");
}

Norm to_norm(const OptionalNorm& norm, size_t width) {
  if (!norm) return {nullptr, 0};
  require(norm->first.size() == width, "a norm has the wrong width");
  return {norm->first.data(), float(norm->second)};
}

Layout to_layout(const LayoutBuffers& buffers) {
  const auto& [rows, spans, starts, slots, positions, tables, block_size] = buffers;
  return {rows.data(),      spans.data(),  starts.data(),        slots.data(),
          positions.data(), tables.data(), int(tables.shape(1)), block_size};
}

Rotation to_rotation(const OptionalRotation& rotation, size_t width) {
  if (!rotation) return {};
  const auto& [table, offset, interleaved, inverse] = *rotation;
  require(offset >= 0 && offset + table.shape(1) <= width, "the rotation does not fit the head");
  return {table.data(), int(table.shape(1)), offset, interleaved, inverse};
}

Softmax to_softmax(const SoftmaxFields& fields, int heads) {
  const auto& [scale, window, sinks, soft_cap] = fields;
  return {float(scale), window.value_or(INT32_MAX), data_or_null(sinks, heads), float(soft_cap)};
}

HyperMix to_mix(Rows mix, Vector base, Vector scale, int streams, double epsilon) {
  require(base.size() == mix.shape(1) && int(base.size()) >= streams,
          "the mix has the wrong width");
  return {mix.data(), base.data(), scale.data(), int(mix.shape(1)), streams, float(epsilon)};
}

int query_heads(const Rows& queries, const KVStorage& cache) {
  require(queries.shape(1) % (cache.heads * cache.head_size) == 0,
          "the query heads do not divide among the key heads");
  return queries.shape(1) / cache.head_size;
}

Op embed(Ints rows, Ints tokens, const Matrix& table, Rows out) {
  require_shape(out, tokens.size(), table.inputs);
  require(!table.below && !table.activation.gated, "embed needs a plain matrix in one format");
  return Embed{rows.data(), tokens.data(), table, out.data()};
}

Op take_rows(Ints rows, Ints indices, Rows x, Rows out) {
  require_shape(out, indices.size(), x.shape(1));
  return TakeRows{rows.data(), indices.data(), x.data(), int(x.shape(1)), out.data()};
}

Op place(Ints rows, std::optional<Ints> positions, int heads, Rows x, int start, int width,
         OptionalNorm norm, std::optional<Vector> bias, OptionalRotation rotation,
         std::optional<Vector> gains, int out_start, Rows out) {
  const int x_stride = x.shape(1) / heads, out_stride = out.shape(1) / heads;
  require_shape(x, out.shape(0), x_stride * heads);
  require(start + width <= x_stride && out_start + width <= out_stride, "the part does not fit");
  return Place{rows.data(),
               data_or_null(positions),
               heads,
               width,
               x.data() + start,
               x_stride,
               to_norm(norm, width),
               data_or_null(bias, width),
               to_rotation(rotation, width),
               data_or_null(gains),
               out.data() + out_start,
               out_stride};
}

Op elementwise(Ints rows, Rows x, Function function, double inner, double outer,
               std::optional<Rows> factors, std::optional<Rows> addend, Rows out) {
  const bool per_row = factors && factors->shape(1) == 1;
  require_shape(out, x.shape(0), x.shape(1));
  return Elementwise{rows.data(),
                     x.data(),
                     int(x.shape(1)),
                     function,
                     float(inner),
                     float(outer),
                     data_or_null(factors, per_row ? x.shape(0) : x.size()),
                     per_row,
                     data_or_null(addend, x.size()),
                     out.data()};
}

Op linear(Ints rows, Rows x, OptionalNorm norm, const Matrix& weight, double scale,
          std::optional<Rows> residual, Rows out) {
  require_shape(x, out.shape(0), weight.inputs);
  require_shape(out, x.shape(0), weight.all_outputs());
  if (residual) require_shape(*residual, x.shape(0), weight.all_outputs());
  return Linear{rows.data(), x.data(),     to_norm(norm, weight.inputs),
                weight,      float(scale), data_or_null(residual),
                out.data()};
}

Op rotate_and_store(Ints rows, Rows qkv, OptionalNorm query_norm, OptionalNorm key_norm,
                    OptionalRotation rotation, Ints positions, Ints kv_slots,
                    const KVStorage& cache, ShardFields shard, Rows out) {
  const int size = cache.head_size;
  require_shape(qkv, out.shape(0), out.shape(1) + 2 * cache.heads * size);
  return RotateAndStore{rows.data(),
                        qkv.data(),
                        query_heads(out, cache),
                        to_norm(query_norm, size),
                        to_norm(key_norm, size),
                        to_rotation(rotation, size),
                        positions.data(),
                        kv_slots.data(),
                        cache,
                        out.data(),
                        to_shard(shard)};
}

Op attend(LayoutBuffers layout, Rows queries, const KVStorage& cache, SoftmaxFields softmax,
          ShardFields shard, Rows out, std::optional<Rows> log_sum_exp) {
  const int heads = query_heads(queries, cache);
  require_shape(out, queries.shape(0), queries.shape(1));
  return Attend{to_layout(layout),
                queries.data(),
                heads,
                cache,
                to_softmax(softmax, heads),
                out.data(),
                to_shard(shard),
                data_or_null(log_sum_exp, out.shape(0) * heads)};
}

Op route(Ints rows, Ints tokens, Rows logits, Scoring scoring, int groups, int groups_kept,
         int ranked_by, bool normalize, double scale, std::optional<Vector> bias,
         std::optional<Rows> table, Rows choices, Rows weights) {
  const int experts = logits.shape(1), chosen = choices.shape(1);
  require_shape(weights, logits.shape(0), chosen);
  require(chosen <= experts && experts % groups == 0 && groups_kept <= groups &&
              (groups == 1 || ranked_by <= experts / groups),
          "the experts do not divide as the routing asks");
  return Route{rows.data(),
               tokens.data(),
               logits.data(),
               experts,
               chosen,
               scoring,
               groups,
               groups_kept,
               ranked_by,
               normalize,
               float(scale),
               data_or_null(bias, experts),
               data_or_null(table),
               choices.data(),
               weights.data()};
}

Op routed_linear(Ints rows, Rows x, const Stack& stack, std::optional<Rows> choices, Rows out) {
  const Matrix& shape = stack.matrices[0];
  const int chosen = choices ? choices->shape(1) : stack.matrices.size();
  const bool shared_input = int(x.shape(1)) == shape.inputs;
  require_shape(x, out.shape(0), shape.inputs * (shared_input ? 1 : chosen));
  require_shape(out, x.shape(0), shape.outputs * chosen);
  return RoutedLinear{rows.data(),
                      x.data(),
                      shared_input,
                      &stack.matrices,
                      data_or_null(choices, x.shape(0) * chosen),
                      chosen,
                      out.data()};
}

Op combine(Ints rows, Rows x, std::optional<Rows> weights, std::optional<Rows> residual, Rows out) {
  const int width = out.shape(1), parts = x.shape(1) / width;
  require_shape(x, out.shape(0), parts * width);
  return Combine{rows.data(),
                 x.data(),
                 parts,
                 width,
                 data_or_null(weights, x.shape(0) * parts),
                 data_or_null(residual, out.size()),
                 out.data()};
}

Op store_rows(LayoutBuffers layout, Rows x, const RowStorage& cache) {
  require(int(x.shape(1)) == cache.width && cache.ratio == 1, "the rows do not match the cache");
  return StoreRows{to_layout(layout), x.data(), cache};
}

Op keep_rows(LayoutBuffers layout, const RowStorage& cache) {
  require(cache.ring > 0, "only a ring has fresh rows to keep");
  return KeepRows{to_layout(layout), cache};
}

Op compress(LayoutBuffers layout, const RowStorage& states, Rows position_bias, OptionalNorm norm,
            RotationFields rotation, const RowStorage& entries) {
  require_shape(position_bias, entries.ratio, states.width / 2);
  require(states.format == Format::float32 &&
              (states.width == 2 * entries.width || states.width == 4 * entries.width),
          "the states do not match the entries");
  return Compress{to_layout(layout),
                  states,
                  position_bias.data(),
                  to_norm(norm, entries.width),
                  to_rotation(rotation, entries.width),
                  entries};
}

Op select_top(LayoutBuffers layout, Rows queries, Rows weights, const RowStorage& keys, Rows out) {
  require_shape(queries, out.shape(0), weights.shape(1) * keys.width);
  require(keys.shard.size == 1, "an indexer must see all its keys");
  return SelectTop{to_layout(layout), queries.data(), weights.data(), int(weights.shape(1)), keys,
                   int(out.shape(1)), out.data()};
}

Op attend_rows(LayoutBuffers layout, Rows queries, SoftmaxFields softmax,
               std::optional<RowStorage> recent, std::optional<RowStorage> entries,
               std::optional<Rows> selected, Rows out, std::optional<Rows> log_sum_exp) {
  require(recent || entries, "there is nothing to attend to");
  const int width = recent ? recent->width : entries->width, heads = queries.shape(1) / width;
  require_shape(queries, out.shape(0), heads * width);
  require(out.shape(1) <= queries.shape(1) && (!entries || entries->width == width),
          "the rows differ in width");
  return AttendRows{to_layout(layout),
                    queries.data(),
                    heads,
                    width,
                    int(out.shape(1)) / heads,
                    to_softmax(softmax, heads),
                    recent.value_or(RowStorage{}),
                    entries.value_or(RowStorage{}),
                    data_or_null(selected),
                    selected ? int(selected->shape(1)) : 0,
                    out.data(),
                    data_or_null(log_sum_exp, out.shape(0) * heads)};
}

Op hyper_gates(Ints rows, Rows mix, Vector base, Vector scale, double epsilon, Rows out) {
  const HyperMix checked = to_mix(mix, base, scale, out.shape(1), epsilon);
  return HyperGates{rows.data(), checked, out.data()};
}

Op hyper_merge(Ints rows, Rows streams, Rows update, Rows mix, Vector base, Vector scale,
               double epsilon, int iterations, Rows out) {
  const int width = update.shape(1), n = streams.shape(1) / width;
  require_shape(mix, streams.shape(0), 2 * n + n * n);
  require_shape(out, streams.shape(0), n * width);
  return HyperMerge{rows.data(),    to_mix(mix, base, scale, n, epsilon),
                    iterations,     width,
                    streams.data(), update.data(),
                    out.data()};
}

Op sample(Rows logits, Array<uint8_t, 1> draws, Ints out) {
  require(draws.size() == logits.shape(0) * sizeof(Draw) && out.size() == logits.shape(0),
          "each row needs one draw and one token");
  return Sample{int(logits.shape(0)), int(logits.shape(1)), logits.data(),
                reinterpret_cast<const Draw*>(draws.data()), out.data()};
}

Op log_sum_exp(Rows x, Array<float, 1> out) {
  require(out.size() == x.shape(0), "each row needs one result");
  return LogSumExp{int(x.shape(0)), int(x.shape(1)), x.data(), out.data()};
}

Op quantize(Rows weights, Format format, int group, Array<uint8_t, 2> codes, Rows scales) {
  require(group > 0 && group % kTile == 0, "groups must be whole tiles");
  require_shape(weights, scales.shape(0), scales.shape(1) * group);
  require(codes.size() == weights.size(), "each weight needs one code");
  return Quantize{int(weights.shape(0)), int(weights.shape(1)), group,        format,
                  weights.data(),        codes.data(),          scales.data()};
}

Op stream(Array<uint8_t, 1> data) { return Stream{data.data(), data.size()}; }

// No argument is converted, for the reason that `exact` gives.
template <class... Arguments>
void def_op(nb::class_<Program>& program, const char* name, Op (*make)(Arguments...)) {
  const auto append = [make](Program& self, Arguments... arguments) {
    self.ops.push_back(make(arguments...));
  };
  program.def(name, append, ((void)sizeof(Arguments), nb::arg().noconvert().none())...);
}

}  // namespace

void bind_ops(nb::class_<Program>& program) {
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
  def_op(program, "compress", compress);
  def_op(program, "select_top", select_top);
  def_op(program, "attend_rows", attend_rows);
  def_op(program, "hyper_gates", hyper_gates);
  def_op(program, "hyper_merge", hyper_merge);
  def_op(program, "sample", sample);
  def_op(program, "log_sum_exp", log_sum_exp);
  def_op(program, "quantize", quantize);
  def_op(program, "stream", stream);
}

}  // namespace outrider
