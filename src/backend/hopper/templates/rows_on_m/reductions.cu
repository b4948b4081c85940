// ---- Reductions with the rows on M ----
//
// A warp holds a whole fragment. So a subtile is one fragment, and a column set is one warpgroup tile. Each `flush` is
// called after every patch.

DEVICE u32 col_set(const ThreadCoord& coord) { return coord.tile.col / WG_TILE_COLS; }
DEVICE bool has_any(const ThreadCoord& coord) { return coord.top < coord.tile.rows && coord.tile.col < coord.p.cols; }

// ptxas moves arithmetic down to its first use, even past the wait for the next stage, and its operands then stay in
// registers and spill. A lane's shuffle from itself is a use that changes nothing.
template <int COUNT> DEVICE void pin_at_stage_end(const ThreadCoord& coord, float (&partials)[COUNT]) {
  if (coord.patch != 3 || coord.ends_fragment()) return;
#pragma unroll
  for (float& partial : partials) partial = __shfl_sync(ALL_LANES, partial, lane_id());
}

// Onto `[row]`. Its slots are [col set][row].
template <class Op>
struct RowReduction : Partials<Op, 2> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) { this->accumulate(i / 2 % 2, coord.has_col(i), value); }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    pin_at_stage_end(coord, this->values);
    if (!coord.ends_fragment()) return;
    const float result = shuffle_reduce<Op>(shuffle_reduce<Op>(this->values[0], this->values[1], 1), 2);
    const u32 below = coord.top + lane_id() % 2 * 8 + lane_id() / 4;
    if (!(lane_id() & 2) && below < coord.tile.rows && has_any(coord)) store_partial<Op>(to, coord.p.rows, col_set(coord), 0, coord.tile.row + below, result);
  }
};

// Onto one half of `[group, col]` or `[col]`. Its slots are [row slot][position].
template <class Op, bool BY_GROUP, u32 HALVES, u32 HALF>
struct ColReduction : Partials<Op, 4> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) { this->accumulate(i / 4 * 2 + i % 2, coord.has_row(i), value); }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    const float result = reduce_across_quads<Op>(this->values);
    const u32 col = coord.tile.col + coord.epi_tile * EPI_TILE_COLS + 16 * coord.patch + place_of_result(fresh_lane());
    const u32 width = HALVES * coord.p.cols, at = HALVES == 1 ? col : position(coord.p.cols, col, HALF);
    if (!(lane_id() & 4) && col < coord.p.cols && has_any(coord)) store_partial<Op>(to, width, row_slot(coord), BY_GROUP * coord.tile.group, at, result);
    this->reset();
  }
};

// Onto `[group]` or a single number. Its slots are [row slot][col set].
template <class Op, bool BY_GROUP>
struct ScalarReduction : Partials<Op, 1> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) { this->accumulate(0, coord.has_row(i) && coord.has_col(i), value); }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    pin_at_stage_end(coord, this->values);
    if (!coord.ends_fragment()) return;
    const float result = reduce_across_warp<Op>(this->values[0]);
    if (lane_id() == 0 && has_any(coord))
      store_partial<Op>(to, SLOTS ? coord.p.col_sets : 1, row_slot(coord), BY_GROUP * coord.tile.group, SLOTS * col_set(coord), result);
  }
};
