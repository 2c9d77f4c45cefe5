// Runs every op on fixed pseudo-random data, and writes the results to stdout as floats.
// It needs no Python, so test_emulated.py can run it for other processors under QEMU.
#include <cstdio>
#include <random>

#include "dispatch.h"

using namespace outrider;

namespace {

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

}  // namespace

int main(int argc, char** argv) {
  const std::string chosen = argc > 1 ? argv[1] : instruction_sets()[0];
  std::fprintf(stderr, "kernels: %s\n", chosen.c_str());
  const Kernels kernels = kernels_for(chosen);
  Team team(3);
  const auto run = [&](const Op& op) { team.run([&](Worker& worker) { kernels(op, worker); }); };

  struct Packing {
    Format format;
    int group, code_bytes, float_bytes;
  };
  for (const auto [format, group, code_bytes, float_bytes] : {Packing{Format::float32, 32, 0, 2048},
                                                              {Format::bfloat16, 32, 0, 1024},
                                                              {Format::float16, 32, 0, 1024},
                                                              {Format::int8, 64, 1024, 32},
                                                              {Format::int8, 32, 512, 32},
                                                              {Format::int8, 16, 256, 32},
                                                              {Format::int6, 16, 192, 32},
                                                              {Format::int5, 32, 320, 32},
                                                              {Format::int4, 64, 512, 32},
                                                              {Format::int4, 32, 256, 32},
                                                              {Format::mxfp4, 32, 256, 32},
                                                              {Format::fp8, 32, 512, 64},
                                                              {Format::fp8, 128, 2048, 64},
                                                              {Format::fp4, 32, 256, 32}}) {
    for (const int32_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 53}) {
      Matrix matrix{nullptr, format, 41, 150, group, rows % 2 == 0};
      matrix.has_offsets = format >= Format::int8 && format <= Format::int4 && rows % 3 == 2;
      const auto stored = blocks(2 * matrix.panels() * matrix.groups(), code_bytes,
                                 float_bytes + matrix.offset_bytes());
      matrix.blocks = stored.data();
      auto x = floats(rows * 150), bias = floats(96), out = floats(rows * 41);
      run(Linear{&rows, x.data(), {}, matrix, bias.data(), out.data(), out.data()});
      emit(out);
      const int32_t one = 1, token = 40;
      run(Embed{&one, &token, matrix, x.data()});
      emit(x);
      const std::vector<Matrix> stack(2, matrix);
      out.resize(2 * out.size());
      run(RoutedLinear{&rows, x.data(), true, &stack, nullptr, 2, 0.5f, out.data()});
      emit(out);
    }
  }

  for (const Format format : {Format::float32, Format::bfloat16, Format::float16, Format::int8}) {
    const int32_t rows = 150, spans = 1, seat = 0, starts[] = {0, rows}, table[] = {0};
    std::vector<int32_t> positions(rows);
    for (int row = 0; row < rows; ++row) positions[row] = row;
    std::vector<float> tiles(160 * 2 * 32), queries(rows * 3 * 24), out(queries.size());
    const Cache cache{tiles.data(), format, 1, 24};
    const auto qkv = floats(rows * 5 * 24), rotations = floats(rows * 24), weight = floats(24);
    run(RotateAndStore{&rows,
                       qkv.data(),
                       3,
                       {weight.data(), 1e-6f},
                       {},
                       rotations.data(),
                       24,
                       positions.data(),
                       positions.data(),
                       cache,
                       queries.data()});
    run(Attend{&spans, queries.data(), 3, cache, starts, &seat, positions.data(), table, 1, 160,
               0.5f, 140, out.data()});
    emit(out);
  }

  {
    const int32_t rows = 150, spans = 1, seat = 0, starts[] = {0, rows}, table[] = {0};
    std::vector<int32_t> positions(rows);
    for (int row = 0; row < rows; ++row) positions[row] = row;
    const Layout layout{&rows, &spans, starts, &seat, positions.data(), table, 1, 160};
    std::vector<float> ring((8 + rows) * 96), pages(40 * 32), selected(rows * 5),
        out(rows * 18 * 24);
    const RowCache states{ring.data(), Format::float32, 96, 1, 8, 8};
    const RowCache entries{pages.data(), Format::float16, 24, 4, 0, 0};
    const auto x = floats(out.size());
    run(StoreRows{layout, x.data(), states});
    run(Compress{
        layout, states, x.data(), {x.data(), 1e-6f}, {x.data(), 8, 16, true, false}, entries});
    run(SelectTop{layout, x.data(), x.data(), 18, entries, 5, selected.data()});
    run(AttendRows{layout,
                   x.data(),
                   18,
                   24,
                   24,
                   0.5f,
                   {},
                   0,
                   entries,
                   selected.data(),
                   5,
                   x.data(),
                   out.data()});
    emit(selected);
    emit(out);
    run(HyperMerge{&rows,
                   {x.data(), x.data(), x.data(), 24, 4, 1e-6f},
                   20,
                   21,
                   x.data(),
                   x.data(),
                   out.data()});
    emit(out);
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

  for (const Format format : {Format::int8, Format::int4}) {
    std::vector<uint8_t> codes(256);
    run(Quantize{2, 128, 64, format, logits.data(), codes.data(), sums.data()});
    emit({codes.begin(), codes.end()});
    emit(sums);
  }
}
