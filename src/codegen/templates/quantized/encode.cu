// ---- Quantising: a thread takes a *run* of 8 neighbours, and the lanes of one block agree on its scale ----
//
// Each step rounds as the CPU reference does.

using Run = float[8];

// A whole tensor's scale, if the caller gives one. One that is too small, infinite or NaN reads as NaN.
struct GivenScale {
{{fields.GivenScale}}

  template <class F> DEVICE float at(u32 matrix) const {
    const float scale = data ? __ldg(data + matrix * stride) : number;
    return scale >= (F::HAS_TENSOR_SCALE ? 0x1p-120f : 0x1p-126f) && scale < INF ? scale : NOT_A_NUMBER;
  }
};

// Where a quantised tensor goes. Strides count bytes.
struct Destination {
{{fields.Destination}}
};

DEVICE float nan_if_infinite(float x) { return fmaf(x, 0.0f, x); }

// The largest magnitude in the runs of LANES neighbouring lanes, leaving out those where `counts` is false.
template <u32 LANES> DEVICE float amax_of(const Run& run, bool counts = true) {
  float amax = fabsf(run[0]);
#pragma unroll
  for (int i = 1; i < 8; ++i) amax = maximum(amax, fabsf(run[i]));
  amax = counts ? amax : 0.0f;
#pragma unroll
  for (u32 bit = 1; bit < LANES; bit *= 2) amax = maximum(amax, __shfl_xor_sync(ALL_LANES, amax, bit));
  return nan_if_infinite(amax);
}

// IEEE's a / b without its branch, given the rounded reciprocal of b. The remainder must not underflow.
DEVICE float exact_quotient(float a, float b, float reciprocal) {
  const float estimate = a * reciprocal;
  return fmaf(-fmaf(b, estimate, -a), reciprocal, estimate);
}

// The same for many values and one scale of any size.
struct Divisor {
  float boost, divisor, reciprocal;

  DEVICE Divisor(float scale) : boost(scale < 0x1p-64f ? 0x1p64f : 1.0f), divisor(scale * boost) {
    const float estimate = rcp_approx(divisor);
    reciprocal = fmaf(fmaf(-divisor, estimate, 1.0f), estimate, estimate);
  }
  DEVICE float quotient(float x) const { return exact_quotient(x * boost, divisor, reciprocal); }
};

// The float32 scale that takes `amax` to 448.
DEVICE float scale_for(float amax) { return amax == 0.0f ? 1.0f : maximum(exact_quotient(amax, 448.0f, 1.0f / 448.0f), 0x1p-126f); }
DEVICE float tensor_scale_for(float amax) { return amax == 0.0f ? 1.0f : maximum(__fdiv_rn(amax, 448.0f * 6.0f), 0x1p-120f); }
DEVICE float canonical(float scale) { return scale == scale ? scale : __uint_as_float(0x7fc00000); }

// Rounds to nearest even by adding a power of two whose last mantissa bit has the weight of the result's last bit.
template <u32 MANTISSA, i32 LEAST> DEVICE u32 bits_of_magnitude(float magnitude) {
  const u32 exponent = max(__float_as_uint(magnitude) >> 23, 127 + LEAST), rounder = (exponent + 23 - MANTISSA) << 23;
  return ((exponent - (127 + LEAST)) << MANTISSA) + __float_as_uint(magnitude + __uint_as_float(rounder)) - rounder;
}

// Saturates. e2m1 has no NaN, so the block's scale must carry it.
template <Element ELEMENT> DEVICE u32 encode(float x) {
  if constexpr (ELEMENT == Element::E2m1) return x == x ? bits_of_magnitude<1, 0>(fminf(fabsf(x), 6.0f)) | __float_as_uint(x) >> 31 << 3 : 0;
  else return x == x ? bits_of_magnitude<3, -6>(fminf(fabsf(x), 448.0f)) | __float_as_uint(x) >> 31 << 7 : 0x7f;
}

{{> encode_pair}}

// One of the two e2m1 numbers round `x`, chosen by a `uniform` number so that the mean is `x`. It saturates.
DEVICE float round_stochastically(float x, float uniform) {
  const float magnitude = minimum(fabsf(x), 6.0f), step = magnitude < 2.0f ? 0.5f : magnitude < 4.0f ? 1.0f : 2.0f;
  const float steps = magnitude * (magnitude < 2.0f ? 2.0f : magnitude < 4.0f ? 1.0f : 0.5f), below = floorf(steps);
  return copysignf((below + (uniform < steps - below)) * step, x);
}
struct ToNearest {
  DEVICE float operator()(float x, int) const { return x; }  // encoding does it
};

template <class F> DEVICE void store_scale(const Scales& scales, u32 index, u32 scale, bool wanted) {
  if constexpr (F::SCALE == Scale::F32) STORE_IF(wanted, "b32 [%0], %2", ptr_add(static_cast<u32*>(scales.data), index), "r"(scale));
  else STORE_IF(wanted, "u8 [%0], %2", ptr_add(static_cast<u8*>(scales.data), index), "r"(scale));
}

// A run in format F, under its block's scale.
template <class F>
struct Encoded {
  u32 scale, words[2 / F::PER_BYTE];

  Encoded() = default;
  // `outer` is the scale of the line or of the tensor, in the formats that have one. NVFP4 passes element `i` through
  // `round(scaled, i)`.
  template <class Round = ToNearest> DEVICE Encoded(const Destination& to, const Run& run, float amax, float outer, Round round = {}) {
    if constexpr (F::BLOCK == 0) {
      scale = __float_as_uint(canonical(outer));
      fill([&](int i) { return __fdiv_rn(nan_if_infinite(run[i]), outer); });
    } else if constexpr (F::SCALE == Scale::F32) {
      const float chosen = scale_for(amax);
      const Divisor divisor(chosen);
      scale = __float_as_uint(canonical(chosen));
      fill([&](int i) { return divisor.quotient(run[i]); });
    } else if constexpr (F::SCALE == Scale::E8m0) {
      constexpr u32 TOP = F::ELEMENT == Element::E2m1 ? 2 : 8;  // the exponent of the largest value
      scale = amax == amax ? max((__float_as_uint(amax) + to.carry) >> 23, TOP) - TOP : 0xff;
      const float reciprocal = amax == amax ? __uint_as_float((254 - scale) << 23) : NOT_A_NUMBER;
      fill([&](int i) { return run[i] * reciprocal; });
    } else {
      scale = encode<Element::E4m3>(maximum(__fdiv_rn(__fdiv_rn(amax, 6.0f), outer), 0x1p-6f));
      const float reciprocal = __fdiv_rn(__frcp_rn(outer), decode<Element::E4m3>(scale));
      fill([&](int i) { return round(run[i] * reciprocal, i); });
    }
  }

  template <class Scaled> DEVICE void fill(Scaled scaled) {
    auto pair = [&](int i) { return encode_pair<F::ELEMENT>(scaled(2 * i), scaled(2 * i + 1)); };
    if constexpr (F::PER_BYTE == 2) words[0] = pair(0) | pair(1) << 8 | pair(2) << 16 | pair(3) << 24;
    else words[0] = pair(0) | pair(1) << 16, words[1] = pair(2) | pair(3) << 16;
  }

  DEVICE void store_packed(char* to, bool wanted) const {
    if constexpr (F::PER_BYTE == 2) STORE_IF(wanted, "b32 [%0], %2", to, "r"(words[0]));
    else STORE_IF(wanted, "v2.b32 [%0], {%2, %3}", to, "r"(words[0]), "r"(words[1]));
  }
};
