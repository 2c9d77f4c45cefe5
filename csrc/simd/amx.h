// The few tile instructions that amx.cpp needs. tests/ops/amx_twin.cpp has them in scalar code.
#pragma once

#include <immintrin.h>

// The compiler does not know that these read memory, so earlier stores have to be made first.
#define OUTRIDER_AFTER_STORES(address, instruction) \
  do {                                              \
    asm volatile("" : : "r"(address) : "memory");   \
    instruction;                                    \
  } while (false)

#define tile_configure(shapes) OUTRIDER_AFTER_STORES(shapes, _tile_loadconfig(shapes))
#define tile_load(tile, rows, stride) OUTRIDER_AFTER_STORES(rows, _tile_loadd(tile, rows, stride))
#define tile_store _tile_stored
#define tile_zero _tile_zero
#define tile_dot _tile_dpbsud  // sums += signed inputs x unsigned codes
#define tile_release _tile_release
