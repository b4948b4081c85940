// ---- Addresses and divisions without wide multiplies ----
//
// An integer multiply that keeps the upper half of its product stalls wgmma, whichever warp runs it. The compiler uses one
// for each address and two for each division, so code that runs during a mainloop calls these instead.

template <class T> DEVICE T* ptr_add(T* pointer, u32 index) {
  constexpr u32 SHIFT = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
  asm("{ .reg .u32 low, high; .reg .pred carry; mov.b64 {low, high}, %0; add.u32 low, low, %1; add.u32 high, high, %2;"
      "setp.lt.u32 carry, low, %1; @carry add.u32 high, high, 1; mov.b64 %0, {low, high}; }"  // ptxas would turn `addc` back into a multiply
      : "+l"(pointer) : "r"(index << SHIFT), "r"(u32(u64(index) >> (32 - SHIFT))));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

DEVICE u64 mul_wide(u32 a, u64 b) {
  const u32 low = u32(b), middle = (a >> 16) * u16(low) + (u32(u16(a)) * u16(low) >> 16), other = u16(a) * (low >> 16) + u16(middle);
  return u64((a >> 16) * (low >> 16) + (middle >> 16) + (other >> 16) + a * u32(b >> 32)) << 32 | a * low;
}

// An exact a / b, from two estimates and a last correction. Each estimate is low by at most 2^-20 of itself, plus one.
DEVICE u32 fast_div(u32 a, u32 b) {
  const float reciprocal = rcp_approx(__uint2float_ru(b)) * (1.0f - 0x1p-21f);
  u32 count = u32(__uint2float_rd(a) * reciprocal);
  count += u32(__uint2float_rd(a - count * b) * reciprocal);
  return count + (a - count * b >= b);
}
DEVICE u32 fast_ceil_div(u32 a, u32 b) { return fast_div(a + b - 1, b); }
