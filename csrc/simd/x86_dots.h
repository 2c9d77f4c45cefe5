// Dot products of bytes, with VNNI's one instruction or with three older ones.
#pragma once

namespace outrider::OUTRIDER_ISA {

#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)

inline IntVector dot_nibbles(IntVector sums, IntVector codes, IntVector inputs) {
  return dot_bytes(sums, codes, inputs);
}

inline IntVector finish_nibbles(IntVector sums) { return sums; }

inline IntVector finish_nibbles(IntVector sums, IntVector factors) { return sums * factors; }

#else  // `pair_sums` adds adjacent products in saturating int16. `QuantizedInput` keeps them in
       // range.

inline IntVector finish_nibbles(IntVector sums, IntVector factors = IntVector{} + 0x10001) {
  return add_pairs(sums, factors);
}

// Stops the compiler from regrouping a chain of additions into a tree, which spills registers.
inline IntVector in_order(IntVector sums) {
  asm("" : "+v"(sums));
  return sums;
}

inline IntVector dot_bytes(IntVector sums, IntVector codes, IntVector inputs) {
  return in_order(sums + finish_nibbles(IntVector(pair_sums(codes, inputs))));
}

// A whole group of narrow products fits in int16, as each pair is at most a code times 128.
inline IntVector dot_nibbles(IntVector sums, IntVector codes, IntVector inputs) {
  return in_order(IntVector(WordPairs(sums) + pair_sums(codes, inputs)));
}

#endif

}  // namespace outrider::OUTRIDER_ISA
