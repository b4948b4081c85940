// ---- Arithmetic beside the tensor cores ----

DEVICE float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

{{#if (eq hopper true)}}
// An integer multiply that keeps the upper half of its product stalls wgmma, whichever warp runs it. The compiler uses
// one for each address and two for each division, so what runs during a product is spelt with these instead.

template <class T> DEVICE T* advanced(T* pointer, u32 index) {
  constexpr u32 SHIFT = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
  asm("{ .reg .u32 low, high; .reg .pred carry; mov.b64 {low, high}, %0; add.u32 low, low, %1; add.u32 high, high, %2;"
      "setp.lt.u32 carry, low, %1; @carry add.u32 high, high, 1; mov.b64 %0, {low, high}; }"  // ptxas sees through `addc`
      : "+l"(pointer) : "r"(index << SHIFT), "r"(u32(u64(index) >> (32 - SHIFT))));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

DEVICE u64 times(u32 a, u64 b) {
  const u32 low = u32(b), middle = (a >> 16) * u16(low) + (u32(u16(a)) * u16(low) >> 16), other = u16(a) * (low >> 16) + u16(middle);
  return u64((a >> 16) * (low >> 16) + (middle >> 16) + (other >> 16) + a * u32(b >> 32)) << 32 | a * low;
}

// Each of the two estimates is low by at most 2^-20 of itself, and one for rounding down.
DEVICE u32 quotient(u32 a, u32 b) {
  const float reciprocal = rough_reciprocal(__uint2float_ru(b)) * (1.0f - 0x1p-21f);
  u32 count = u32(__uint2float_rd(a) * reciprocal);
  count += u32(__uint2float_rd(a - count * b) * reciprocal);
  return count + (a - count * b >= b);
}
{{else}}
template <class T> DEVICE T* advanced(T* pointer, u32 index) { return pointer + index; }
DEVICE u64 times(u32 a, u64 b) { return a * b; }
DEVICE u32 quotient(u32 a, u32 b) { return a / b; }
{{/if}}
DEVICE u32 ceil_quotient(u32 a, u32 b) { return quotient(a + b - 1, b); }
