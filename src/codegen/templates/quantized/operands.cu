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

DEVICE void multiply(float (&acc)[2][MAX_ROWS / 2], float factor) {
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] *= factor;
}

// A scale for each of a tile's rows. Each lane loads one in 32, as the addresses of all its own rows would spill.
struct ShuffledRowScales {
  float loaded[ceil_div(MAX_ROWS, 32)] = {};

  template <class Load> DEVICE void load(const Tile& tile, Load of_row) {
#pragma unroll
    for (u32 i = 0; i < ceil_div(MAX_ROWS, 32); ++i) loaded[i] = of_row(tile.row + min(32 * i + lane_id(), tile.rows - 1));
  }
  // Of the thread's element `i` of fragment number `index`. The whole warp calls this.
  DEVICE float of(u32 index, u32 i) const {
    return __shfl_sync(ALL_LANES, loaded[index / 2], index % 2 * FRAGMENT_ROWS + i / 4 * 8 + lane_id() % 4 * 2 + i % 2);
  }
};

// NVFP4's tensor scales multiply the finished sum. If A is read transposed, its halves divide K, so its scale may change
// halfway. The sum so far is then expressed in units of the second scale.
DEVICE bool starts_second_half(const Scales& of_a, const Problem& p, u32 k_tile) {
  return FormatA::HAS_TENSOR_SCALE && A_MN_MAJOR && of_a.half_stride && k_tile * 2 * BLOCK_K == p.k;
}
DEVICE void rescale_first_half(float (&acc)[2][MAX_ROWS / 2], const Scales& of_a, u32 group) {
  multiply(acc, __fdiv_rn(of_a.tensor_scale(group, false), of_a.tensor_scale(group, true)));
}

// A thread has four columns of its warpgroup's `tile`, which `i` counts as in `ColumnScales`.
DEVICE void apply_tensor_scales(float (&acc)[2][MAX_ROWS / 2], const Quantized (&operands)[2], const Problem& p, const Tile& tile, u32 warp) {
  if constexpr (FormatA::HAS_TENSOR_SCALE) {
    const float first = operands[0].scales.tensor_scale(tile.group, false), second = operands[0].scales.tensor_scale(tile.group, true);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 at = i / 2 * 64 + 16 * warp + i % 2 * 8 + lane_id() / 4, line = line_of(p, tile.col + at % WG_TILE_COLS, at / WG_TILE_COLS);
      const float scale = A_MN_MAJOR || line >= p.cols * PRODUCT_HALVES / 2 ? second : first;
#pragma unroll
      for (u32 row = 0; row < MAX_ROWS / 4; ++row) acc[i / 2][row / 2 * 4 + i % 2 * 2 + row % 2] *= scale;
    }
  }
  if constexpr (FormatB::HAS_TENSOR_SCALE && WGRAD) {
    multiply(acc, operands[1].scales.tensor_scale(tile.group, false));
  } else if constexpr (FormatB::HAS_TENSOR_SCALE) {
    ShuffledRowScales scales;
    scales.load(tile, [&](u32 row) { return __ldg(operands[1].scales.of_line(0, row)); });
#pragma unroll
    for (u32 row = 0; row < MAX_ROWS / 4; ++row) {
      const float scale = scales.of(row / 4, row / 2 % 2 * 4 + row % 2);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) acc[i / 2][row / 2 * 4 + i % 2 * 2 + row % 2] *= scale;
    }
  }
}
