// ---- Fragments ----
//
// The weights lie on the MMA's M axis and the rows on its N axis. A warpgroup holds a *fragment* of 16 rows by 128
// columns of the product, as two *units* of 16 x 64, or as one unit of pairs. Of each unit a thread holds 8
// elements, numbered `i`: 4 rows by 2 columns.

constexpr u32 FRAGMENT_ROWS = 16, UNIT_COLS = 64, UNITS = 2 / PRODUCT_HALVES, TILE_COLS = UNITS * UNIT_COLS;
using Fragment = float[2][8];

// One thread's view of one unit.
struct Site {
  const Problem& p;
  const Tile& tile;
  u32 warp, top, unit;  // `top` counts rows from the tile's first

  // The thread's two columns lie in these runs of 8.
  DEVICE u32 octet(u32 which) const { return WOVEN ? warp + 4 * which : 2 * warp + which; }
  DEVICE u32 unit_col(int i) const { return octet(i / 2 % 2) * 8 + lane_id() / 4; }
  DEVICE u32 unit_row(int i) const { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }
  DEVICE u32 tile_col(int i) const { return unit * UNIT_COLS + unit_col(i); }
  DEVICE u32 tile_row(int i) const { return top + unit_row(i); }
  // Past the edges lies anything at all, NaN included.
  DEVICE bool has_col(int i) const { return i32(tile_col(i)) < i32(p.cols - tile.col); }
  DEVICE bool has_row(int i) const { return tile_row(i) < tile.rows; }
};

// An input that is small enough to be read where it lies. Without `data` it is `number`.
struct Vector { const void* data; u64 along, across; float number; };

template <class T> DEVICE float load(const Vector& vector, u32 along, u32 across) {
  const T* at = static_cast<const T*>(vector.data) + (times(along, vector.along) + times(across, vector.across));
  if constexpr (__is_enum(T)) return unpack<T>(__ldg(reinterpret_cast<const u16*>(at)), 0);
  else return __ldg(at);
}
template <class T> DEVICE float load(const Vector& vector) { return vector.data ? load<T>(vector, 0, 0) : vector.number; }
