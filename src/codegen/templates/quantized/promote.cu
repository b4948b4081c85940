// ---- Promotion: each k-tile's partial sums are multiplied by float32 scales, and added to the accumulators ----
//
// A stage ends with a table of its scales: one for each of the tile's rows, and then A_SCALES for each warpgroup tile.

constexpr u32 A_SCALES = {{a_scales}};  // one, one for each half, or one for each column

DEVICE void cp_async_word(u32 to, const char* from) { asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory"); }

// Where a row's scale lies in the table. A thread's four rows of each fragment lie side by side, for one 16-byte load.
DEVICE u32 table_index(u32 row) { return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2; }

// One warp loads the tables of a block's tile. Past the tile's edges it repeats the last scale.
struct ScaleLoader {
  static constexpr u32 COUNT = WG_TILES * A_SCALES, ROW_COPIES = ceil_div(MAX_ROWS, 32), COL_COPIES = ceil_div(COUNT, 32);
  const Scales &of_a, &of_b;
  u32 rows[ROW_COPIES], cols[COL_COPIES];  // the byte offset of each of the lane's scales, in the first block along K

  DEVICE ScaleLoader(const Quantized (&operands)[2], const Problem& p, const Tile& tile)
      : of_a(operands[0].scales), of_b(operands[1].scales) {
#pragma unroll
    for (u32 i = 0; i < ROW_COPIES; ++i) rows[i] = 4 * of_b.at(0, tile.row + min(32 * i + lane_id(), tile.rows - 1), 0);
#pragma unroll
    for (u32 i = 0; i < COL_COPIES; ++i) {
      const u32 at = (32 * i + lane_id()) * (128 / A_SCALES), col = min(tile.col + at / 128 * WG_TILE_COLS + at % WG_TILE_COLS, p.cols - 1);
      cols[i] = 4 * of_a.at(tile.group, line_of(p, col, at % 128 / WG_TILE_COLS), 0);
    }
  }

  DEVICE void load(u32 table, u32 block) const {
    const char* from_rows = static_cast<const char*>(of_b.data) + 4 * block * of_b.block;
    const char* from_cols = static_cast<const char*>(of_a.data) + 4 * block * of_a.block;
#pragma unroll
    for (u32 i = 0; i < ROW_COPIES; ++i)
      if (32 * i + lane_id() < MAX_ROWS) cp_async_word(table + 4 * (32 * i + table_index(lane_id())), from_rows + rows[i]);
#pragma unroll
    for (u32 i = 0; i < COL_COPIES; ++i)
      if (32 * i + lane_id() < COUNT) cp_async_word(table + 4 * (MAX_ROWS + 32 * i + lane_id()), from_cols + cols[i]);
  }
};

// The scales of a thread's four columns: two in each half of its warpgroup tile.
struct ColumnScales {
  float of[2][2];

  DEVICE ColumnScales(u32 table, u32 wg_index, u32 warp) {
    const u32 own = table + 4 * (MAX_ROWS + wg_index * A_SCALES + (A_SCALES == 128 ? 16 * warp + lane_id() / 4 : 0));
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 at = (i / 2 * 64 + i % 2 * 8) * A_SCALES / 128;
      of[i / 2][i % 2] = i && at == 0 ? of[0][0] : i == 3 && at == 1 ? of[1][0] : __uint_as_float(ld_shared(own + 4 * at));
    }
  }
};

// The scales of a thread's four rows of one fragment.
struct RowScales {
  float of[4];
  DEVICE void load(u32 table, u32 fragment) { ld_shared_v4(table + 64 * fragment + 16 * (lane_id() % 4), of); }
};

// For a thread's 8 elements of one half of a fragment.
DEVICE void promote(float* acc, const float* partial, const float (&cols)[2], const RowScales& rows) {
#pragma unroll
  for (int i = 0; i < 8; ++i) acc[i] = fmaf(partial[i], cols[i / 2 % 2] * rows.of[i / 4 * 2 + i % 2], acc[i]);
}
