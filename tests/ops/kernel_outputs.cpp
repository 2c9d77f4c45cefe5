// Runs every op that has a result on fixed pseudo-random data, and writes them to stdout as floats.
// It needs no Python, so test_emulated.py can run it for other processors under QEMU.
#include <cstdio>
#include <numeric>
#include <random>

#include "dispatch.h"

using namespace outrider;

namespace {

constexpr Format kCacheFormats[] = {Format::float32, Format::bfloat16, Format::float16,
                                    Format::int8};

constexpr Function kFunctions[] = {Function::identity,  Function::silu,       Function::gelu,
                                   Function::gelu_tanh, Function::relu2,      Function::sigmoid,
                                   Function::tanh,      Function::signed_root};

std::mt19937 generator;

std::vector<float> floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 2001) - 1000) / 1000.0f;
  return values;
}

// Every other byte is the top of a number near 0.01 to 1, in any of the float formats.
std::vector<uint8_t> blocks(size_t count, size_t code_bytes, size_t float_bytes) {
  std::vector<uint8_t> bytes(count * (code_bytes + float_bytes));
  for (size_t i = 0; i < bytes.size(); ++i) {
    const bool exponent = i % (code_bytes + float_bytes) >= code_bytes && i % 2 == 1;
    bytes[i] = exponent ? 0x3c | (generator() & 0x81) : generator();
  }
  return bytes;
}

void emit(const std::vector<float>& values) {
  std::fwrite(values.data(), sizeof(float), values.size(), stdout);
}

void emit_bytes(const void* data, size_t count) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  emit({bytes, bytes + count});
}

}  // namespace

int main(int argc, char** argv) {
  const std::string chosen = argc > 1 ? argv[1] : instruction_sets()[0];
  std::fprintf(stderr, "kernels: %s\n", chosen.c_str());
  const Kernels kernels = kernels_for(chosen);
  Team team(3);
  const auto run = [&](const Op& op) {
    team.run(1, [&](size_t, Worker& worker) { kernels(op, worker); });
  };

  struct Packing {
    Format format;
    int group, float_bytes, superblock = 0;
  };
  std::vector<Packing> packings = {
      {Format::float32, 32, 2048}, {Format::bfloat16, 32, 1024}, {Format::float16, 32, 1024},
      {Format::int8, 64, 32},      {Format::int8, 32, 32},       {Format::int8, 16, 32},
      {Format::int6, 16, 32},      {Format::int5, 32, 32},       {Format::int4, 64, 32},
      {Format::int4, 32, 32},      {Format::q4_1, 32, 32},       {Format::q5_1, 32, 32},
      {Format::iq4_nl, 32, 32},    {Format::fp8, 32, 64},        {Format::fp8, 128, 64},
      {Format::fp4, 32, 0},        {Format::nvfp4, 16, 0}};
  for (int which = 0; const Superblock& kind : kSuperblocks) {
    packings.push_back({Format::superblock, 256, kind.has_minima ? 64 : 32, which++});
  }
  std::vector<uint32_t> lattice(2048);
  std::vector<uint16_t> folded(2048);
  for (const auto [format, group, float_bytes, superblock] : packings) {
    const Superblock& kind = kSuperblocks[superblock];
    uint8_t levels[16];
    for (uint8_t& level : levels) level = generator() % (group == 256 ? kind.top + 1 : 256);
    for (uint32_t& point : lattice)
      point = generator() & (kind.span == 8 ? 0x33333333 : 0x07070707);
    for (int i = 0; i < 2048; ++i) folded[i] = lattice[i] | lattice[i] >> kind.fold();
    for (const int32_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 53}) {
      Matrix matrix{{}, 0, format, 41, 150, group};
      if (rows % 2 == 0) matrix.activation = {{Function::silu}, true};
      matrix.superblock = superblock, matrix.codebook = {levels, lattice.data(), folded.data()};
      matrix.lead = group == 256 ? 200 : 0;
      matrix.has_offsets = format == Format::q4_1 || format == Format::q5_1 ||
                           (format >= Format::int8 && format <= Format::int4 && rows % 3 == 2);
      const size_t floats_bytes = float_bytes + 32 * matrix.has_offsets;
      auto stored = blocks(2 * matrix.panels() * matrix.groups(),
                           matrix.block_bytes() - floats_bytes, floats_bytes);
      if (format == Format::fp4) {  // the last 16 bytes of a block are exponents
        for (size_t i = 0; i < stored.size(); ++i)
          stored[i] = i % 272 < 256 ? stored[i] : 120 + stored[i] % 4;
      }
      matrix.panel_stride = matrix.groups() * matrix.block_bytes();
      matrix.halves[0] = stored.data(), matrix.halves[1] = stored.data() + stored.size() / 2;
      auto x = floats(rows * 150), bias = floats(96), out = floats(rows * 41);
      matrix.bias = bias.data();
      if (format == Format::nvfp4) matrix.gains = bias.data();
      run(Linear{&rows, x.data(), {}, matrix, 1, out.data(), out.data()});
      emit(out);
      const int32_t one = 1, token = 40;
      run(Embed{&one, &token, matrix, x.data()});
      emit(x);
      std::vector<Matrix> stack(2, matrix);
      const Function first = rows == 4 ? Function::situ : kFunctions[rows % 7];
      const Curve second{rows == 4 ? Function::soft_cap : Function::plus_one, 0.5f};
      for (Matrix& each : stack) each.activation = {{first, 0.5f}, rows % 2 == 0, second};
      out.resize(2 * out.size());
      run(RoutedLinear{&rows, x.data(), true, &stack, nullptr, 2, out.data()});
      emit(out);
      if (rows != 8) continue;
      // Act-order columns, with a norm before them.
      std::vector<int32_t> order(150);
      for (int i = 0; i < 150; ++i) order[i] = i * 7 % 150;
      matrix.order = order.data(), matrix.lead = 0;
      const auto gains = floats(150);
      run(Linear{&rows, x.data(), {gains.data(), 1e-6f}, matrix, 0.3f, nullptr, out.data()});
      emit(out);
    }
  }

  for (const Format format : kCacheFormats) {
    const int32_t rows = 150, spans = 1, slot = 0, starts[] = {0, rows}, table[] = {0};
    std::vector<int32_t> positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    std::vector<float> tiles(160 * 2 * 32), queries(rows * 3 * 24), out(queries.size());
    const KVStorage cache{tiles.data(), format, 1, 24};
    const auto qkv = floats(rows * 5 * 24), rotations = floats(rows * 24), weight = floats(24);
    run(RotateAndStore{&rows,
                       qkv.data(),
                       3,
                       {weight.data(), 1e-6f},
                       {},
                       {rotations.data(), 24, 0, false, false},
                       positions.data(),
                       positions.data(),
                       cache,
                       queries.data()});
    const Layout prompt{&rows, &spans, starts, &slot, positions.data(), table, 1, 160};
    for (const Softmax& softmax : {Softmax{0.5f, 140}, Softmax{0.5f, 140, weight.data(), 1.5f}}) {
      run(Attend{prompt, queries.data(), 3, cache, softmax, out.data()});
      emit(out);
    }
    for (const int32_t last : {1, 2, 3, 5, 7}) {  // decoding, and checking drafts
      const int32_t ends[] = {0, last};
      out.resize(last * 3 * 24);
      const Layout step{&last, &spans, ends, &slot, &positions[rows - last], table, 1, 160};
      run(Attend{step, queries.data(), 3, cache, {0.5f, 160}, out.data()});
      emit(out);
    }
  }

  for (const Format format : kCacheFormats) {
    const int32_t rows = 40, spans = 1, slot = 0, starts[] = {0, rows}, table[] = {0};
    const int width = 72;  // in int8, a whole group and a part of one
    std::vector<int32_t> positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    const Layout layout{&rows, &spans, starts, &slot, positions.data(), table, 1, 160};
    std::vector<float> pooled((8 + rows) * 4 * width), ring((24 + rows) * 80), pages(40 * 80),
        selected(rows * 5), out(rows * 18 * width);
    std::vector<uint16_t> ring_scales((24 + rows) * 2), page_scales(40 * 2);
    const RowStorage states{pooled.data(), Format::float32, 4 * width, 1, 8, 8};
    const RowStorage recent{ring.data(), format, width, 1, 24, 24, ring_scales.data()};
    const RowStorage entries{pages.data(), format, width, 4, 0, 0, page_scales.data()};
    const auto x = floats(out.size());
    run(StoreRows{layout, x.data(), states});
    run(StoreRows{layout, x.data(), recent});
    run(Compress{
        layout, states, x.data(), {x.data(), 1e-6f}, {x.data(), 8, 16, true, false}, entries});
    run(SelectTop{layout, x.data(), x.data(), 18, entries, 5, selected.data()});
    run(AttendRows{layout,
                   x.data(),
                   18,
                   width,
                   width,
                   {0.5f, 24, x.data()},
                   recent,
                   entries,
                   selected.data(),
                   5,
                   out.data()});
    run(KeepRows{layout, recent});
    emit(selected);
    emit(out);
    emit_bytes(ring.data(), 24 * 80 * bits(format) / 8);
  }

  {
    const int32_t rows = 3, indices[] = {2, 0, 1};
    const auto x = floats(rows * 4 * 21);
    const Norm norm{x.data(), 1e-6f};
    const HyperMix mix{x.data(), x.data(), x.data(), 24, 4, 1e-6f};
    std::vector<float> choices(rows * 4), out(x.size());
    const std::initializer_list<Op> ops = {
        Place{&rows,
              nullptr,
              1,
              21,
              x.data(),
              21,
              norm,
              nullptr,
              {},
              nullptr,
              out.data(),
              30,
              indices},
        Place{&rows,
              indices,
              4,
              21,
              x.data(),
              21,
              norm,
              x.data(),
              {x.data(), 8, 2, false, true},
              x.data(),
              out.data(),
              21},
        Route{&rows, indices, x.data(), 20, 4, Scoring::softmax, 4, 2, 2, true, 2.5f, x.data(),
              nullptr, choices.data(), out.data()},
        Combine{&rows, x.data(), 4, 21, x.data(), x.data(), out.data()},
        HyperGates{&rows, mix, out.data()},
        HyperMerge{&rows, mix, 20, 21, x.data(), x.data(), out.data()}};
    for (const Op& op : ops) {
      run(op);
      emit(out);
    }
    emit(choices);
  }

  for (const Function function : kFunctions) {
    const int32_t rows = 3;
    const auto x = floats(rows * 333), y = floats(x.size());
    std::vector<float> out(x.size());
    for (const bool per_row : {false, true}) {
      run(Elementwise{&rows, x.data(), 333, function, per_row ? 100.0f : 4.0f, 0.7f, y.data(),
                      per_row ? 111 : 1, per_row ? nullptr : y.data(), out.data()});
      emit(out);
    }
  }

  for (const int kind : {0, 1, 2}) {  // a decay for each head, for each channel, and Mamba-2
    const int32_t rows = 29, spans = 1, slot = 0, starts[] = {0, rows}, base = 3, settled = 20;
    const int heads = 4, decays = kind == 1 ? 24 : 1, channels = 2 * 2 * 24 + heads * 40;
    const int width = channels + heads * decays + (kind == 2 ? 0 : heads);
    std::vector<int32_t> positions(rows);
    std::iota(positions.begin(), positions.end(), 6);
    const Layout layout{&rows, &spans, starts, &slot, positions.data(), &slot, 1, 160};
    const auto x = floats(rows * width);
    const float rates[] = {0.01f, 0.3f, 2, 90};
    auto ring = floats(8 * round_up(width, kTile)), states = floats(heads * 24 * 48), out = x;
    const History history{x.data(), {ring.data(), Format::float32, width, 1, 8, 8}};
    run(Convolve{layout, history, {x.data(), nullptr, 3, width, 2, Function::silu}, out.data()});
    emit(out);
    run(Recur{layout,
              &base,
              &settled,
              history,
              {x.data(), x.data(), 4, channels, 1, Function::silu},
              2,
              24,
              40,
              0,
              2,
              rates,
              x.data(),
              kind == 1 ? -5.0f : 0,
              kind == 2 ? x.data() : nullptr,
              heads,
              decays,
              states.data(),
              out.data()});
    emit(out);
    emit(states);
  }

  const auto logits = floats(4 * 1001);
  const Draw draws[] = {
      {1, 0, 1, 0, 0}, {2, 1, 1, 0, 0}, {3, 0.1f, 0.9f, 0, 0}, {4, 1, 1, 0.2f, 9}};
  std::vector<int32_t> tokens(4);
  std::vector<float> sums(4);
  run(Sample{4, 1001, logits.data(), draws, tokens.data()});
  run(LogSumExp{4, 1001, logits.data(), sums.data()});
  emit({tokens.begin(), tokens.end()});
  emit(sums);

  const auto* bytes = reinterpret_cast<const uint8_t*>(logits.data());
  for (const Format format : {Format::int8, Format::int4}) {
    std::vector<uint8_t> codes(256);
    uint16_t scales[4];
    run(Quantize{2, 120, 64, format, Format::float32, bytes, 512, codes.data(), scales});
    emit_bytes(codes.data(), codes.size());
    emit_bytes(scales, sizeof scales);
  }

  std::vector<uint8_t> panels(2 * 3 * kTile * 7);
  const std::vector<Move> moves = {
      {1, 0, 3, 0, 0xff00}, {0, 0, 0, 5, 0xffff00ff}, {0, 1, 0, 0, ~0u}};
  run(Interleave{19, 3, {{bytes, 21, 7, 7}}, moves, {0x80, 0}, {4, 2, 1}, panels.data()});
  emit_bytes(panels.data(), panels.size());
}
