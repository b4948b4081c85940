// ---- Functions of the language that CUDA lacks, or has only with a branch ----
//
// Each warp scheduler has just one warp in the epilogue, so latency is hidden only by interleaving that warp's elements.
// The compiler cannot interleave them across a branch, however rarely it is taken.

DEVICE float where(bool condition, float a, float b) { return condition ? a : b; }
DEVICE float relu(float x) { return maximum(x, 0.0f); }

DEVICE float sigmoid(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * -1.44269504f));
  return rcp_approx(1.0f + y);
}

// The nearest value of a narrow float type, ties to even, saturating. `least` is its least normal value. Every product is
// by a power of two, and so is exact.
template <u32 MANTISSA_BITS> DEVICE float nearest(float x, float least, float largest) {
  x = minimum(maximum(x, -largest), largest);
  const u32 binade = max(__float_as_uint(x) & 0x7f800000, __float_as_uint(least));
  const float steps = rintf(x * __uint_as_float(0x7f800000 - binade) * (1 << (MANTISSA_BITS - 1)));
  return steps * (1.0f / (1 << MANTISSA_BITS)) * __uint_as_float(binade);
}
DEVICE float to_bf16(float x) { return nearest<7>(x, 0x1p-126f, 0x1.fep127f); }
DEVICE float to_f16(float x) { return nearest<10>(x, 0x1p-14f, 65504.0f); }
DEVICE float to_e4m3(float x) { return nearest<3>(x, 0x1p-6f, 448.0f); }
DEVICE float to_e5m2(float x) { return nearest<2>(x, 0x1p-14f, 57344.0f); }
DEVICE float to_e2m1(float x) { return nearest<1>(x, 1.0f, 6.0f); }

// What a store keeps of a value.
DEVICE float as_bf16(float x) { return __uint_as_float(pack<bf16>(0.0f, x)); }
DEVICE float as_f16(float x) { return unpack<f16>(pack<f16>(x, 0.0f), 0); }

// An approximate quotient, refined by one step of Newton's method. Zeros and infinities skip that step.
DEVICE float divide(float a, float b) {
  const float scale = fabsf(b) < 0x1p-64f ? 0x1p32f : fabsf(b) > 0x1p64f ? 0x1p-32f : 1.0f;
  a *= scale, b *= scale;
  const float reciprocal = rcp_approx(b), estimate = a * reciprocal, refined = fmaf(fmaf(-b, estimate, a), reciprocal, estimate);
  return where(fabsf(refined) > 0.0f, refined, estimate);
}

// Near 0 the hardware's logarithm has few correct digits, so there it is the series of 2 atanh(t / 2).
DEVICE float log_of_one_plus(float x) {
  const float t = x * rcp_approx(fmaf(x, 0.5f, 1.0f)), t2 = t * t;
  const float series = fmaf(fmaf(fmaf(5.47115225e-4f, t2, 2.18763645e-3f), t2, 1.25067281e-2f), t2, 8.33330229e-2f);
  float bits;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(bits) : "f"(1.0f + x));
  return where(fabsf(x - 0.25f) < 0.75f, fmaf(series * t2, t, t), bits * 0.693147182f);
}

DEVICE float minus_multiple_of_pi(float x, float count) {
  return fmaf(count, 3.55271368e-15f, fmaf(count, 8.74227766e-8f, fmaf(count, -3.14159274f, x)));
}

// sin(x + phase * pi) for x >= 0, with `sign`'s top bit flipping the result's. Adding ROUNDER rounds to a whole number.
DEVICE float shifted_sine(float x, float phase, u32 sign) {
  constexpr float ROUNDER = 0x1.8p23f;
  x = minus_multiple_of_pi(x, 2.0f * rintf(x * 0.159154937f));
  x = minimum(maximum(x, -0x1p15f), 0x1p15f);  // matters only where x was too large to have a meaningful angle
  const float halves = fmaf(x, 0.318309873f, phase) + ROUNDER, r = minus_multiple_of_pi(x, halves - ROUNDER - phase), r2 = r * r;
  const float series = fmaf(fmaf(fmaf(2.60547517e-6f, r2, -1.98094727e-4f), r2, 8.33306462e-3f), r2, -0.166666597f);
  return __uint_as_float(__float_as_uint(fmaf(series * r2, r, r)) ^ __float_as_uint(halves) << 31 ^ sign & 1u << 31);
}
DEVICE float sine(float x) { return shifted_sine(fabsf(x), 0.0f, __float_as_uint(x)); }
DEVICE float cosine(float x) { return shifted_sine(fabsf(x), 0.5f, 0); }
