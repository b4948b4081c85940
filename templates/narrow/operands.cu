// ---- Quantised operands ----
//
// Each is `[matrix][line][depth]`, with its blocks along the depth. A weight gradient's come transposed, and padded
// with zeros: each 128 rows of a group are a matrix, and the group that starts at row s has those from s / 128 + group on.

using PanelFormat = {{panel_format}};
using RowFormat = {{row_format}};

// Lines start at multiples of 16 bytes, and strides count in those.
struct Codes { const uint4* data; u32 matrix, line; };
struct Quantized { Codes codes; Scales scales; };

DEVICE u32 first_matrix(const Tile& tile, u32 start) { return WGRAD ? start / 128 + tile.group : tile.group; }

// The line of a panel's operand that holds one half of a column.
DEVICE u32 line_of(const Problem& p, u32 col, u32 half) { return PRODUCT_HALVES == 1 ? col : position(p.cols, col, half); }

// NVFP4's second scale is the same along the whole product, so it is applied at the end.
template <class F> DEVICE void apply_tensor_scale(Accumulators& acc, const Scales& scales, u32 group) {
  if constexpr (F::HAS_TENSOR_SCALE) {
    const float scale = __ldg(advanced(scales.of_tensor, group * scales.tensor_stride));
#pragma unroll
    for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] *= scale;
  }
}
DEVICE void apply_tensor_scales(Accumulators& acc, const Quantized (&operands)[2], u32 group) {
  apply_tensor_scale<PanelFormat>(acc, operands[0].scales, group), apply_tensor_scale<RowFormat>(acc, operands[1].scales, group);
}
