// ---- The low-rank product with the rows on N: it is added to each fragment in turn ----

class LowRankProduct {
  static constexpr u32 K_STEPS = {{low_rank.k_steps}}, QUADS = 4 * K_STEPS;  // in registers at once
  static constexpr bool LOOPS = {{low_rank.loops}};  // whether the factors have more
  const LowRank& factors;
  const Problem& p;
  const Tile& tile;
  u32 warp;
  const uint2* own_row;      // the lane's first in the current fragment
  i32 rows_left;             // from there on
  uint2 cols[K_STEPS][2][2];  // of each half, the lane's two columns
  uint2 rows[K_STEPS][2];     // loaded a fragment ahead

 public:
  DEVICE LowRankProduct(const LowRank& factors, const Problem& p, const Tile& tile, u32 warp)
      : factors(factors), p(p), tile(tile), warp(warp),
        own_row(ptr_add(factors.rows, (tile.row + lane_id() / 4) * factors.row_pitch + lane_id() % 4)), rows_left(tile.rows - lane_id() / 4) {
    load_cols(0), load_rows(0);
  }

  // For each fragment, in ascending order.
  DEVICE void add_to(Fragment& fragment) {
    multiply(fragment);
    if constexpr (LOOPS) {
#pragma unroll 1
      for (u32 first = QUADS; first < factors.quads; first += QUADS) load_cols(first), load_rows(first), multiply(fragment);
      load_cols(0);
    }
    own_row = ptr_add(own_row, FRAGMENT_ROWS * factors.row_pitch), rows_left -= FRAGMENT_ROWS;
    load_rows(0);
  }

 private:
  DEVICE void load_cols(u32 first) {
    const uint2* matrix = ptr_add(factors.cols, tile.group * factors.group_pitch + lane_id() % 4);
#pragma unroll
    for (u32 i = 0; i < 4 * K_STEPS; ++i) {
      const u32 k_step = i / 4, half = i / 2 % 2, col = tile.col + ThreadCoord{p, tile, warp, 0, half % EPI_TILES}.tile_col(i % 2 * 2);
      const u32 line = PRODUCT_HALVES == 2 ? position(p.cols, col, half) : col;
      cols[k_step][half][i % 2] = factors.load(ptr_add(matrix, line * factors.col_pitch), col < p.cols, first + 4 * k_step);
    }
  }

  DEVICE void load_rows(u32 first) {
#pragma unroll
    for (u32 i = 0; i < 2 * K_STEPS; ++i)
      rows[i / 2][i % 2] = factors.load(ptr_add(own_row, i % 2 * 8 * factors.row_pitch), i32(i % 2 * 8) < rows_left, first + i / 2 * 4);
  }

  DEVICE void multiply(Fragment& fragment) const {
#pragma unroll
    for (u32 i = 0; i < 4 * K_STEPS; ++i) mma_ranks(fragment[i / 2 % 2] + i % 2 * 4, cols[i / 4][i / 2 % 2], rows[i / 4][i % 2]);
  }
};
