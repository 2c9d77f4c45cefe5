// A quick comparison of two builds of the kernels, for one that is new to its hardware.
#include <chrono>
#include <cstring>
#include <random>

#include "dispatch.h"

namespace outrider {
namespace {

constexpr int32_t kRows = 2 * 48 + 5;  // whole bands and tiles, and some left over
constexpr int kOutputs = 64, kInputs = 1024, kRepeats = 5;

// Random codes, and scales that are small but not subnormal.
std::vector<uint8_t> random_blocks(const Matrix& matrix, std::mt19937& random) {
  const size_t size = matrix.block_bytes(), scales = size - 4 * kTile;
  std::vector<uint8_t> bytes(2 * matrix.panels() * matrix.groups() * size);
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = i % size >= scales && i % 2 ? 0x2c : random();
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
  for (const auto [format, group] : {std::pair{Format::int8, 32},
                                     {Format::int8, 64},
                                     {Format::int4, 32},
                                     {Format::int5, 32},
                                     {Format::superblock, 256}}) {
    Matrix matrix{{}, 0, format, kOutputs, kInputs, group};
    const auto blocks = random_blocks(matrix, random);
    matrix.panel_stride = matrix.groups() * matrix.block_bytes();
    matrix.halves[0] = blocks.data(), matrix.halves[1] = blocks.data() + blocks.size() / 2;
    our_seconds += best_seconds(kernels, Linear{&kRows, x.data(), {}, matrix, 1, {}, ours.data()});
    their_seconds +=
        best_seconds(trusted, Linear{&kRows, x.data(), {}, matrix, 1, {}, theirs.data()});
    if (std::memcmp(ours.data(), theirs.data(), ours.size() * sizeof(float))) return 0;
  }
  return their_seconds / our_seconds;
}

}  // namespace outrider
