// A quick comparison of two builds of the kernels, for one that is new to its hardware.
#include <chrono>
#include <cstring>
#include <random>

#include "dispatch.h"

namespace outrider {
namespace {

constexpr int32_t kRows = 2 * 48 + 5;  // whole bands and tiles, and some left over
constexpr int kOutputs = 64, kInputs = 1024, kRepeats = 3;
constexpr std::pair<Format, int> kFormats[] = {
    {Format::int8, 32},   {Format::int8, 64},       {Format::int4, 32}, {Format::int4, 64},
    {Format::int5, 32},   {Format::q4_1, 32},       {Format::q5_1, 32}, {Format::fp4, 32},
    {Format::iq4_nl, 32}, {Format::superblock, 256}};

// Random codes, and scales that are small but not subnormal.
std::vector<uint8_t> random_blocks(const Matrix& matrix, std::mt19937& random) {
  const size_t size = matrix.block_bytes(), scales = size - 4 * kTile;
  std::vector<uint8_t> bytes(2 * matrix.panels() * matrix.groups() * size);
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = i % size < scales ? random() : 0x2c + random() % 4;
  }
  return bytes;
}

double best_seconds(Kernels kernels, const Op& op) {
  using Clock = std::chrono::steady_clock;
  Team team(1);
  auto best = Clock::duration::max();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto started = Clock::now();
    team.run(1, [&](size_t, Worker& worker) { kernels(op, worker); });
    best = std::min(best, Clock::now() - started);
  }
  return std::chrono::duration<double>(best).count();
}

}  // namespace

double trial(Kernels kernels, Kernels trusted) {
  std::mt19937 random;
  std::vector<float> x(kRows * kInputs), ours(kRows * kOutputs), theirs(ours.size());
  for (float& value : x) value = int(random() % 2001) - 1000;
  double our_seconds = 0, their_seconds = 0;
  uint8_t levels[16];
  for (uint8_t& level : levels) level = random();
  for (const auto [format, group] : kFormats) {
    Matrix matrix{{}, 0, format, kOutputs, kInputs, group};
    matrix.has_offsets = format == Format::q4_1 || format == Format::q5_1;
    matrix.codebook.levels = levels;
    const auto blocks = random_blocks(matrix, random);
    matrix.panel_stride = matrix.groups() * matrix.block_bytes();
    matrix.halves[0] = blocks.data(), matrix.halves[1] = blocks.data() + blocks.size() / 2;
    const std::vector<Matrix> stack{matrix};
    for (const bool is_routed : {false, true}) {
      const auto product = [&](std::vector<float>& out) -> Op {
        std::fill(out.begin(), out.end(), 0.0f);
        if (is_routed) return RoutedLinear{&kRows, x.data(), true, &stack, {}, 1, out.data()};
        return Linear{&kRows, x.data(), {}, matrix, 1, {}, out.data()};
      };
      our_seconds += best_seconds(kernels, product(ours));
      their_seconds += best_seconds(trusted, product(theirs));
      if (std::memcmp(ours.data(), theirs.data(), ours.size() * sizeof(float))) return 0;
    }
  }
  return their_seconds / our_seconds;
}

}  // namespace outrider
