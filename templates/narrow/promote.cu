// ---- Promotion: float32 scales multiply each stage's partial sums, on their way to the accumulators ----
//
// A stage ends with a table of its scales: those of the tile's rows, and then so many for each panel.

constexpr u32 PANEL_SCALES = {{panel_scales}};  // one, one for each half, or one for each column

DEVICE void copy_word(u32 to, const char* from) { asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory"); }

// A thread's four rows of each fragment lie side by side.
DEVICE u32 place_in_table(u32 row) { return row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2; }

// One warp fills the tables of a block's tile. Past the tile's edges it repeats the last scale.
struct Tables {
  static constexpr u32 COUNT = PANELS * PANEL_SCALES, ROW_COPIES = ceil_div(MAX_ROWS, 32), COL_COPIES = ceil_div(COUNT, 32);
  const Scales &of_panels, &of_rows;
  u32 rows[ROW_COPIES], cols[COL_COPIES];  // the bytes to each of the lane's scales, in the first block

  DEVICE Tables(const Quantized (&operands)[2], const Problem& p, const Tile& tile, u32 start)
      : of_panels(operands[0].scales), of_rows(operands[1].scales) {
    const u32 matrix = first_matrix(tile, start);
#pragma unroll
    for (u32 i = 0; i < ROW_COPIES; ++i) rows[i] = 4 * of_rows.at(matrix, tile.row + min(32 * i + lane_id(), tile.rows - 1), 0);
#pragma unroll
    for (u32 i = 0; i < COL_COPIES; ++i) {
      const u32 at = (32 * i + lane_id()) * (128 / PANEL_SCALES), col = min(tile.col + at / 128 * TILE_COLS + at % TILE_COLS, p.cols - 1);
      cols[i] = 4 * of_panels.at(matrix, line_of(p, col, at % 128 / TILE_COLS), 0);
    }
  }

  DEVICE void fill(u32 table, u32 block) const {
    const char* from_rows = static_cast<const char*>(of_rows.data) + 4 * block * of_rows.block;
    const char* from_cols = static_cast<const char*>(of_panels.data) + 4 * block * of_panels.block;
#pragma unroll
    for (u32 i = 0; i < ROW_COPIES; ++i)
      if (32 * i + lane_id() < MAX_ROWS) copy_word(table + 4 * (32 * i + place_in_table(lane_id())), from_rows + rows[i]);
#pragma unroll
    for (u32 i = 0; i < COL_COPIES; ++i)
      if (32 * i + lane_id() < COUNT) copy_word(table + 4 * (MAX_ROWS + 32 * i + lane_id()), from_cols + cols[i]);
  }
};

// The scales of a thread's four columns: two in each half of its panel.
struct ColumnScales {
  float of[2][2];

  DEVICE ColumnScales(u32 table, u32 panel, u32 warp) {
    const u32 own = table + 4 * (MAX_ROWS + panel * PANEL_SCALES + (PANEL_SCALES == 128 ? 16 * warp + lane_id() / 4 : 0));
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 at = (i / 2 * 64 + i % 2 * 8) * PANEL_SCALES / 128;
      of[i / 2][i % 2] = i && at == 0 ? of[0][0] : i == 3 && at == 1 ? of[1][0] : __uint_as_float(load_word(own + 4 * at));
    }
  }
};

// The scales of a thread's four rows of one fragment.
struct RowScales {
  float of[4];
  DEVICE void load(u32 table, u32 fragment) { load_floats(table + 64 * fragment + 16 * (lane_id() % 4), of); }
};

// For a thread's 8 elements of one half of a fragment.
DEVICE void promote(float* acc, const float* partial, const float (&cols)[2], const RowScales& rows) {
#pragma unroll
  for (int i = 0; i < 8; ++i) acc[i] = fmaf(partial[i], cols[i / 2 % 2] * rows.of[i / 4 * 2 + i % 2], acc[i]);
}
