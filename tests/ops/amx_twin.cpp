// csrc/amx.cpp with scalar code for its tile instructions. This aborts where the hardware would
// fault, by the rules in Intel's description of each instruction.
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace twin {

struct Shapes {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

thread_local Shapes shapes;
thread_local uint8_t tiles[8][16][64];
long products = 0;

void need(bool condition) {
  if (!condition) std::abort();
}

void configure(const void* given) {
  std::memcpy(&shapes, given, 64);
  need(shapes.palette == 1 && shapes.start_row == 0);
  for (const uint8_t byte : shapes.reserved) need(byte == 0);
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = shapes.rows[tile], bytes = shapes.row_bytes[tile];
    need((rows == 0) == (bytes == 0) && rows <= (tile < 8 ? 16 : 0) && bytes <= 64);
  }
}

int rows_of(int tile) {
  need(shapes.palette && shapes.rows[tile] && shapes.row_bytes[tile] % 4 == 0);
  return shapes.rows[tile];
}

void load(int tile, const void* from, size_t stride) {
  for (int row = 0; row < rows_of(tile); ++row) {
    std::memcpy(tiles[tile][row], (const char*)from + row * stride, shapes.row_bytes[tile]);
  }
}

void store(int tile, void* to, size_t stride) {
  for (int row = 0; row < rows_of(tile); ++row) {
    std::memcpy((char*)to + row * stride, tiles[tile][row], shapes.row_bytes[tile]);
  }
}

void zero(int tile) { std::memset(tiles[tile], 0, rows_of(tile) * 64); }

void dot(int sums, int a, int b) {
  need(sums != a && sums != b && a != b && rows_of(sums) == rows_of(a));
  need(shapes.row_bytes[a] == 4 * rows_of(b) && shapes.row_bytes[sums] == shapes.row_bytes[b]);
  __atomic_add_fetch(&products, 1, __ATOMIC_RELAXED);
  for (int row = 0; row < rows_of(sums); ++row) {
    for (int n = 0; n < shapes.row_bytes[sums] / 4; ++n) {
      for (int k = 0; k < shapes.row_bytes[a]; ++k) {
        reinterpret_cast<int32_t*>(tiles[sums][row])[n] +=
            int8_t(tiles[a][row][k]) * tiles[b][k / 4][4 * n + k % 4];
      }
    }
  }
}

void release() { shapes = {}; }

__attribute__((destructor)) void check_that_it_was_used() { need(products > 100); }

}  // namespace twin

#define tile_configure twin::configure
#define tile_load twin::load
#define tile_store twin::store
#define tile_zero twin::zero
#define tile_dot twin::dot
#define tile_release twin::release

#define OUTRIDER_ISA amx
#define OUTRIDER_ISA_HEADER "avx512.h"
#include "amx.cpp"

std::vector<std::string> outrider::instruction_sets() { return {"amx"}; }

outrider::Kernels outrider::kernels_for(const std::string&) { return amx::run; }
