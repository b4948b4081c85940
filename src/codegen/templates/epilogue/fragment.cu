// ---- Fragments: what the epilogue takes from a mainloop ----
//
// A *fragment* is 16 rows by 128 columns of the product. That is two *epilogue tiles* of 16 x 64, or one of pairs, each of
// four *patches* of 16 x 16. A warp works on one patch at a time, of which a thread holds 8 elements, numbered `i`.
//
// Each warp of a warpgroup usually has one patch of every epilogue tile, and a thread 4 rows by 2 columns of it. With the
// rows on M, each warp has whole fragments, and a thread 2 rows by 4 columns of a patch.

constexpr u32 FRAGMENT_ROWS = 16, EPI_TILE_COLS = 64, EPI_TILES = 2 / PRODUCT_HALVES, WG_TILE_COLS = EPI_TILES * EPI_TILE_COLS;
using Fragment = float[2][8];

// The lane's number, read afresh, so that addresses made from it cannot be hoisted out of the loop. There they would
// take registers that the accumulators need.
DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Where one thread's elements of one patch lie.
struct ThreadCoord {
  const Problem& p;
  const Tile& tile;
  u32 patch, top, epi_tile;  // `top` counts rows from the tile's first

  // Which of the epilogue tile's runs of 8 columns is the patch's first or second.
  DEVICE u32 col_octet(u32 which) const { return INTERLEAVED_N_MAJOR ? patch + 4 * which : 2 * patch + which; }
  static DEVICE u32 along_n(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }
  DEVICE u32 epi_col(int i) const { return ROWS_ON_M ? 16 * patch + along_n(i) : col_octet(i / 2 % 2) * 8 + lane_id() / 4; }
  DEVICE u32 epi_row(int i) const { return ROWS_ON_M ? i / 2 % 2 * 8 + lane_id() / 4 : along_n(i); }
  DEVICE u32 tile_col(int i) const { return epi_tile * EPI_TILE_COLS + epi_col(i); }
  DEVICE u32 tile_row(int i) const { return top + epi_row(i); }
  // An element past the tile's edge may hold anything, NaN included.
  DEVICE bool has_col(int i) const { return i32(tile_col(i)) < i32(p.cols - tile.col); }
  DEVICE bool has_row(int i) const { return tile_row(i) < tile.rows; }
  DEVICE bool has_octet(u32 which) const { return i32(epi_tile * EPI_TILE_COLS + 8 * col_octet(which)) < i32(p.cols - tile.col); }
  DEVICE bool ends_fragment() const { return epi_tile == EPI_TILES - 1 && patch == 3; }
};

// An input that is broadcast along rows or columns, and is read straight from global memory. Without `data` it is `number`.
struct Broadcast {
{{fields.Broadcast}}
};

template <class T> DEVICE float load(const Broadcast& input, u32 along, u32 across) {
  const T* at = static_cast<const T*>(input.data) + (mul_wide(along, input.along) + mul_wide(across, input.across));
  if constexpr (__is_enum(T)) return unpack<T>(__ldg(reinterpret_cast<const u16*>(at)), 0);
  else return __ldg(at);
}
template <class T> DEVICE float load(const Broadcast& input) { return input.data ? load<T>(input, 0, 0) : input.number; }
