// ---- The low-rank product with the rows on M: a warp adds it to all of its accumulators, 16 ranks at a time ----

template <u32 BLOCKS>
DEVICE void add_low_rank(float (&acc)[BLOCKS][64], const LowRank& factors, const Problem& p, const Tile& tile, u32 warp) {
  const u32 own_row = FRAGMENT_ROWS * warp + lane_id() / 4;
  const uint2* matrix = ptr_add(factors.cols, tile.group * factors.group_pitch + lane_id() % 4);
#pragma unroll 1
  for (u32 first = 0; first < factors.quads; first += 4) {
    uint2 rows[BLOCKS][2], cols[16];
#pragma unroll
    for (u32 i = 0; i < 2 * BLOCKS; ++i) {
      const u32 row = own_row + i / 2 * 64 + i % 2 * 8;
      rows[i / 2][i % 2] = factors.load(ptr_add(factors.rows, (tile.row + row) * factors.row_pitch + lane_id() % 4), row < tile.rows, first);
    }
#pragma unroll
    for (u32 octet = 0; octet < 16; ++octet) {
      const u32 col = tile.col + 8 * octet % WG_TILE_COLS + lane_id() / 4;
      const u32 line = PRODUCT_HALVES == 2 ? position(p.cols, col, octet / 8) : col;
      cols[octet] = factors.load(ptr_add(matrix, line * factors.col_pitch), col < p.cols, first);
    }
#pragma unroll
    for (u32 i = 0; i < 16 * BLOCKS; ++i) mma_ranks(acc[i % BLOCKS] + 4 * (i / BLOCKS), rows[i % BLOCKS], cols[i / BLOCKS]);
  }
}
