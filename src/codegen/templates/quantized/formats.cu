// ---- Low-precision formats ----

enum class Element { E4m3, E2m1 };
enum class Scale { F32, E8m0, E4m3 };

// BLOCK neighbours in a line share a scale, or with 0 the whole line does.
template <Element ELEMENT_, Scale SCALE_, u32 BLOCK_>
struct Format {
  static constexpr Element ELEMENT = ELEMENT_;
  static constexpr Scale SCALE = SCALE_;
  static constexpr u32 BLOCK = BLOCK_, PER_BYTE = ELEMENT == Element::E2m1 ? 2 : 1;
  static constexpr bool HAS_TENSOR_SCALE = SCALE == Scale::E4m3;
};
{{#each formats}}
using {{word}} = Format<Element::{{element}}, Scale::{{scale}}, {{block}}>;
{{/each}}
struct Unquantized { static constexpr bool HAS_TENSOR_SCALE = false; };

// Where the scales of a tensor `[matrix][line][k]` lie. Strides count scales, and 2^shift lines share one.
struct Scales {
{{fields.Scales}}

  DEVICE u32 at(u32 m, u32 l, u32 b) const { return m * matrix + (l >> shift) * line + b * block; }
  // Unless `half_stride` is 0, each half of a matrix's lines has a tensor scale of its own.
  DEVICE float tensor_scale(u32 m, bool second_half) const { return __ldg(of_tensor + (m * tensor_stride + (second_half ? half_stride : 0))); }
  // Unless `line_stride` is 0, each line has.
  DEVICE float* of_line(u32 m, u32 l) const { return of_tensor + (m * tensor_stride + l * line_stride); }
};

// The magnitude of a finite float with MANTISSA bits of mantissa, whose least normal number is 2^LEAST.
template <u32 MANTISSA, i32 LEAST> DEVICE float magnitude_of(u32 bits) {
  return __uint_as_float(bits << (23 - MANTISSA)) * __uint_as_float((253 + LEAST) << 23);
}

template <Element ELEMENT> DEVICE float decode(u32 bits) {
  if constexpr (ELEMENT == Element::E2m1) return copysignf(magnitude_of<1, 0>(bits & 7), __uint_as_float(bits << 28));
  else return (bits & 0x7f) == 0x7f ? NOT_A_NUMBER : copysignf(magnitude_of<3, -6>(bits & 0x7f), __uint_as_float(bits << 24));
}
