// Two values, the first in the low bits.
template <Element ELEMENT> DEVICE u32 encode_pair(float first, float second) {
  if constexpr (ELEMENT == Element::E4m3) {
    u16 both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(second), "f"(first));
    return both;
  } else {
    return encode<ELEMENT>(first) | encode<ELEMENT>(second) << 4;
  }
}
