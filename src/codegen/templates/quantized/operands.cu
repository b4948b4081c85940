// ---- Quantised operands ----
//
// Each is `[matrix][line][k]`, with its scale blocks along K. A weight gradient's operands come transposed and padded with
// zeros: every 128 rows of a group are one matrix, and the group that starts at row s has those from s / 128 + group on.

using FormatA = {{format_a}};
using FormatB = {{format_b}};

// Lines start at multiples of 16 bytes, and strides count in those.
struct PackedValues {
{{fields.PackedValues}}
};
struct Quantized {
{{fields.Quantized}}
};

DEVICE u32 first_matrix(const Tile& tile, u32 start) { return WGRAD ? start / 128 + tile.group : tile.group; }

// The line of A that holds one half of a column.
DEVICE u32 line_of(const Problem& p, u32 col, u32 half) { return PRODUCT_HALVES == 1 ? col : position(p.cols, col, half); }

// NVFP4's tensor scale is constant along K, so it is applied once, after the mainloop.
template <class F> DEVICE void apply_tensor_scale(float (&acc)[2][MAX_ROWS / 2], const Scales& scales, u32 group) {
  if constexpr (F::HAS_TENSOR_SCALE) {
    const float scale = __ldg(ptr_add(scales.of_tensor, group * scales.tensor_stride));
#pragma unroll
    for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] *= scale;
  }
}
DEVICE void apply_tensor_scales(float (&acc)[2][MAX_ROWS / 2], const Quantized (&operands)[2], u32 group) {
  apply_tensor_scale<FormatA>(acc, operands[0].scales, group), apply_tensor_scale<FormatB>(acc, operands[1].scales, group);
}
