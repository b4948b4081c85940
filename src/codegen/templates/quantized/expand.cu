// ---- From FP8 or FP4 to bf16, two values to a word ----
//
// To *expand* a value is to shift its bits into the low end of a bf16's exponent and the top of its mantissa. The result is
// the value divided by 2^BIAS, subnormals included. One multiply removes the bias and another applies the block's scale.
// Both are exact, as the product has at most 6 significant bits.

DEVICE u32 prmt(u32 a, u32 b, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}
DEVICE u32 duplicate(u32 pair, u32 which) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[which]));
  return pair;
}
DEVICE u32 mul_bf16x2(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}
DEVICE constexpr u32 power_of_two(i32 exponent) { return (127 + exponent) * 0x00800080; }
constexpr u32 TWO_NANS = 0x7fc07fc0;

// These expand bytes `first` and `second` of a word, or both nibbles of one byte. NaN is left to the caller.
DEVICE u32 expand_e4m3(u32 word, u32 first, u32 second) { return prmt(word, 0, 0x8080 + first * 0x11 + second * 0x1100) * 16 & 0x87f087f0; }
DEVICE u32 expand_e2m1(u32 word, u32 byte) { return prmt(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + byte * 0x101) * 0x1040 & 0x81c081c0; }
template <Element ELEMENT> constexpr i32 BIAS = ELEMENT == Element::E2m1 ? 126 : 120;
template <class F> DEVICE u32 unbiased(u32 pair) { return mul_bf16x2(pair, power_of_two(BIAS<F::ELEMENT>)); }

// Sets the top bit of each byte that is e4m3's NaN. The other bits mean nothing.
DEVICE u32 nans_of(u32 word) { return (word & 0x7f7f7f7f) + 0x01010101; }
// For bytes `first` and `second`: a bf16 with all bits set, which is NaN, where the byte is NaN, and otherwise 0.
DEVICE u32 expand_nans(u32 word, u32 first, u32 second) { return prmt(nans_of(word), 0, 0x8888 + first * 0x11 + second * 0x1100); }

// An 8-bit scale as two copies of a bf16. A float32 scale gives 1 here, as promotion applies it later.
template <class F> DEVICE u32 factor_of(u32 bits) {
  if (F::SCALE == Scale::E8m0) return bits == 0xff ? TWO_NANS : max(bits * 0x00800080, 0x00400040);
  if (F::SCALE == Scale::E4m3) return nans_of(bits) & 0x80 ? TWO_NANS : mul_bf16x2(expand_e4m3(bits, 0, 0), power_of_two(BIAS<Element::E4m3>));
  return power_of_two(0);
}

// A *small* factor stays finite when multiplied by 2^BIAS, so one multiply can do for both. MX weights' nearly always are.
template <class F> DEVICE bool is_small(u32 bits) { return F::SCALE == Scale::F32 || F::SCALE == Scale::E8m0 && bits < 255 - BIAS<F::ELEMENT>; }
template <class F, bool SMALL> DEVICE u32 scaled(u32 expanded, u32 factor) { return mul_bf16x2(SMALL ? expanded : unbiased<F>(expanded), factor); }
