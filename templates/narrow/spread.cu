// ---- From codes to bf16, two values to a word ----
//
// A code's bits, *spread* at the foot of a bf16's exponent, are its value over a power of two, subnormals included. One
// multiply undoes that and another applies a narrow scale. Both are exact, as the product has at most 6 bits.

DEVICE u32 permute(u32 a, u32 b, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}
DEVICE u32 twice(u32 pair, u32 which) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[which]));
  return pair;
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}
DEVICE constexpr u32 power_of_two(i32 exponent) { return (127 + exponent) * 0x00800080; }
constexpr u32 TWO_NANS = 0x7fc07fc0;

// Bytes `first` and `second` of a word, or the two halves of one. NaN is left to the caller.
DEVICE u32 spread_e4m3(u32 word, u32 first, u32 second) { return permute(word, 0, 0x8080 + first * 0x11 + second * 0x1100) * 16 & 0x87f087f0; }
DEVICE u32 spread_e2m1(u32 word, u32 byte) { return permute(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + byte * 0x101) * 0x1040 & 0x81c081c0; }
template <Element ELEMENT> constexpr i32 BIAS = ELEMENT == Element::E2m1 ? 126 : 120;
template <class F> DEVICE u32 unbiased(u32 pair) { return multiply_pairs(pair, power_of_two(BIAS<F::ELEMENT>)); }

// The top bit of each byte that is e4m3's NaN, among other bits.
DEVICE u32 nans_of(u32 word) { return (word & 0x7f7f7f7f) + 0x01010101; }

// What a narrow scale's code stands for, twice. A float32 scale is applied later.
template <class F> DEVICE u32 factor_of(u32 code) {
  if (F::SCALE == Scale::E8m0) return code == 0xff ? TWO_NANS : max(code * 0x00800080, 0x00400040);
  if (F::SCALE == Scale::E4m3) return nans_of(code) & 0x80 ? TWO_NANS : multiply_pairs(spread_e4m3(code, 0, 0), power_of_two(BIAS<Element::E4m3>));
  return power_of_two(0);
}

// A *small* factor stays finite when it is unbiased itself, which saves a multiply. Those of MX weights nearly always are.
template <class F> DEVICE bool is_small(u32 code) { return F::SCALE == Scale::F32 || F::SCALE == Scale::E8m0 && code < 255 - BIAS<F::ELEMENT>; }
template <class F, bool SMALL> DEVICE u32 scaled(u32 spread, u32 factor) { return multiply_pairs(SMALL ? spread : unbiased<F>(spread), factor); }
