// ---- Reductions with the rows on N ----
//
// A subtile is two fragments, and a column set is one warp's patches of a warpgroup tile.

DEVICE u32 col_set(const ThreadCoord& coord) { return coord.tile.col / WG_TILE_COLS * 4 + coord.patch; }

// Onto `[row]`, flushed after each fragment. Its slots are [col set][row].
template <class Op>
struct RowReduction : Partials<Op, 4> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) {
    this->accumulate(i / 4 * 2 + i % 2, coord.has_col(i), value);
  }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    float result = reduce_across_quads<Op>(this->values);
    u32 lane = lane_id(), below = coord.top + place_of_result(lane), row = coord.tile.row + below;
    bool is_valid = !(lane & 4) && below < coord.tile.rows && coord.tile.col < coord.p.cols;
    if (is_valid) store_partial<Op>(to, coord.p.rows, col_set(coord), 0, row, result);
    this->reset();
  }
};

// Onto one half of `[group, col]` or `[col]`, flushed after each subtile. Its slots are [row slot][position].
template <class Op, bool BY_GROUP, u32 HALVES, u32 HALF>
struct ColReduction : Partials<Op, 2 * EPI_TILES> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) {
    this->accumulate(2 * coord.epi_tile + i / 2 % 2, coord.has_row(i), value);
  }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    const float* values = this->values;
    float result = shuffle_reduce<Op>(values[0], values[1], 1);
    if constexpr (EPI_TILES == 2) result = shuffle_reduce<Op>(result, shuffle_reduce<Op>(values[2], values[3], 1), 2);
    else result = shuffle_reduce<Op>(result, 2);
    u32 lane = fresh_lane(), epi_tile = lane / 2 % 2, col = coord.tile.col + epi_tile * EPI_TILE_COLS + coord.col_octet(lane % 2) * 8 + lane / 4;
    u32 width = HALVES * coord.p.cols, at = HALVES == 1 ? col : position(coord.p.cols, col, HALF);
    if (epi_tile < EPI_TILES && col < coord.p.cols) store_partial<Op>(to, width, row_slot(coord), BY_GROUP * coord.tile.group, at, result);
    this->reset();
  }
};

// Onto `[group]` or a single number, flushed after each subtile. Its slots are [row slot][col set].
template <class Op, bool BY_GROUP>
struct ScalarReduction : Partials<Op, 1> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) {
    this->accumulate(0, coord.has_row(i) && coord.has_col(i), value);
  }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    float result = reduce_across_warp<Op>(this->values[0]);
    if (lane_id() == 0 && coord.tile.col < coord.p.cols)
      store_partial<Op>(to, SLOTS ? coord.p.col_sets : 1, row_slot(coord), BY_GROUP * coord.tile.group, SLOTS * col_set(coord), result);
    this->reset();
  }
};
