// The AVX-512 kernels for a processor that has only AVX2, as QEMU cannot run them. It stands in
// for dispatch.cpp. Lanes, tiles and sums are the real build's; SIMDe supplies the instructions.
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstdint>

namespace {

template <class Element>
using Lanes [[gnu::vector_size(16 * sizeof(Element))]] = Element;

template <class From, class To, class Register>
Lanes<To> convert(Register x) {
  return __builtin_convertvector(Lanes<From>(x), Lanes<To>);
}

}  // namespace

#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_loadu_si512 simde_mm512_loadu_si512
#define _mm512_mask_blend_epi16 simde_mm512_mask_blend_epi16
#define _mm512_permutex2var_epi16 simde_mm512_permutex2var_epi16
#define _mm512_set1_epi16 simde_mm512_set1_epi16
#define _mm512_test_epi16_mask simde_mm512_test_epi16_mask
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_slli_epi32 simde_mm512_slli_epi32
// Debian's SIMDe lacks the conversions.
#define _mm512_cvtepi8_epi32(x) __m512i(convert<int8_t, int32_t>(x))
#define _mm512_cvtepi32_epi8(x) __m128i(convert<int32_t, int8_t>(x))
#define _mm512_cvtepi32_ps(x) convert<int32_t, float>(x)
#define _mm512_cvtepu16_epi32(x) __m512i(convert<uint16_t, int32_t>(x))
#define _mm512_cvtph_ps(x) convert<_Float16, float>(x)

#define __AVX512VNNI__
#define OUTRIDER_ISA avx512
#define OUTRIDER_ISA_HEADER "avx512.h"
#include "kernels.cpp"

std::vector<std::string> outrider::instruction_sets() { return {"avx512"}; }

outrider::Kernels outrider::kernels_for(const std::string&) { return avx512::run; }
