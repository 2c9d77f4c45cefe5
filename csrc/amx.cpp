// AMX for products of many rows with integer weights. All else goes to the AVX-512 kernels.
//
// A block's lines, 16 outputs by 4 inputs, are already a tile's rows. Tiles give the exact integers
// that VNNI does, and the same code scales them, so the bits do not depend on which is used.
#include "dispatch.h"
#include "kernels/experts.h"
#ifndef tile_dot
#include "simd/amx.h"
#endif

namespace outrider {

namespace avx512 {
void run(const Op&, Worker&);
}

namespace amx {

constexpr int kTileRows = 16;

// Tiles 0 and 1 hold the sums of two panels, 2 and 3 their codes, and 4 the inputs.
struct alignas(kCacheLine) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64};
  uint8_t rows[16] = {kTileRows, kTileRows, 0, 0, kTileRows};

  explicit TileShapes(int group) { row_bytes[4] = group, rows[2] = rows[3] = group / 4; }
};

template <class Format>
struct Tiled : Format {
  using Input = typename Format::Input;

  static constexpr int kRows = kTileRows, kQuads = Format::kGroup / 4;

  template <int Rows>
  static OUTRIDER_INLINE void accumulate(const Tile& tile, const Input* inputs) {
    if constexpr (Rows < kTileRows) return accumulate_rest(tile, inputs, Rows);
    IntVector unpacked[kPanels][kQuads];
    const void* codes[] = {lines(tile, 0, unpacked[0]), lines(tile, 1, unpacked[1])};
    typename Format::Sums sums[kTileRows];
    tile_zero(0);
    tile_zero(1);
    tile_load(4, inputs->codes, sizeof(Input));
    tile_load(2, codes[0], kCacheLine);
    tile_load(3, codes[1], kCacheLine);
    tile_dot(0, 4, 2);
    tile_dot(1, 4, 3);
    for (int at = 0; at <= Format::kCodeBytes; at += kCacheLine) Format::prefetch(tile, at);
    tile_store(0, &sums[0][0], sizeof sums[0]);
    tile_store(1, &sums[0][1], sizeof sums[0]);
    OUTRIDER_UNROLL
    for (int row = 0; row < kTileRows; ++row) {
      for (IntVector& sum : sums[row]) sum += inputs[row].correction;
    }
    Format::add_scaled(tile, inputs, sums);
  }

 private:
  static OUTRIDER_INLINE const void* lines(const Tile& tile, int panel, IntVector* unpacked) {
    if (Format::kQuadsInLine == 1) return tile.blocks[panel];
    OUTRIDER_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      unpacked[quad] = Format::unpack(tile.blocks[panel], quad, tile.codebook);
    }
    return unpacked;
  }

  __attribute__((flatten, noinline)) static void accumulate_rest(const Tile& whole,
                                                                 const Input* inputs, int rows) {
    for_row_tiles<Format::kRows>(rows, [&]<int Rows>(int row) {
      Tile tile = whole;
      for (Floats*& totals : tile.totals) totals += row;
      Format::template accumulate<Rows>(tile, inputs + row);
    });
  }
};

// Returns false if tiles are no use for this format. Groups of 16 spend their time on scaling.
template <template <class> class Product>
bool run_tiled(const auto& op, const Matrix& matrix, Worker& worker) {
  bool is_done = false;
  with_format(matrix, [&]<class Format>() {
    if constexpr (requires { requires Format::kLines > 0 && Format::kGroup >= 32; }) {
      const TileShapes shapes(Format::kGroup);
      tile_configure(&shapes);
      Product<Tiled<Format>>(op).run(worker);
      tile_release();  // or the system would save 8 KiB of registers at every switch
      is_done = true;
    }
  });
  return is_done;
}

void run(const Op& op, Worker& worker) {
  if (const auto* it = std::get_if<Linear>(&op); it && *it->rows >= kTileRows) {
    if (run_tiled<MatrixProduct>(*it, it->weight, worker)) return;
  }
  if (const auto* it = std::get_if<RoutedLinear>(&op); it && *it->rows >= kTileRows) {
    if (run_tiled<RoutedProduct>(*it, it->stack->front(), worker)) return;
  }
  avx512::run(op, worker);
}

}  // namespace amx
}  // namespace outrider
