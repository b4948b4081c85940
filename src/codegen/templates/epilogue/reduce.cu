// ---- Reductions ----
//
// A thread accumulates its elements in order, and lanes are combined in a fixed tree. Both orders depend only on where an
// element lies in the problem, never on the tiling. Only `store_partial` differs between deterministic and atomic kernels.

constexpr bool SLOTS = {{slots}};  // each partial result has a slot of its own; otherwise atomics combine them

struct Sum {
  static DEVICE float identity() { return 0.0f; }
  static DEVICE float combine(float a, float b) { return a + b; }
  static DEVICE void combine_atomically(float* result, float value) { atomicAdd(result, value); }
};

struct Amax {
  static DEVICE float identity() { return -INF; }
  static DEVICE float combine(float a, float b) { return maximum(a, b); }
  // Positive floats, and NaN above them, order as signed integers. Negative ones order as unsigned, in reverse.
  static DEVICE void combine_atomically(float* result, float value) {
    if (__float_as_int(value) >= 0) atomicMax(reinterpret_cast<i32*>(result), __float_as_int(value));
    else atomicMin(reinterpret_cast<u32*>(result), __float_as_uint(value));
  }
};

// Slots and results are both lines of `width`.
template <class Op> DEVICE void store_partial(float* to, u32 width, u32 slot_line, u32 result_line, u32 at, float value) {
  if constexpr (SLOTS) *ptr_add(to + mul_wide(slot_line, width), at) = value;
  else Op::combine_atomically(ptr_add(to + mul_wide(result_line, width), at), value);
}

// Combines across the two lanes that differ in `bit`.
template <class Op> DEVICE float shuffle_reduce(float value, u32 bit) { return Op::combine(value, __shfl_xor_sync(ALL_LANES, value, bit)); }
// The same for two values with one shuffle: the lane without the bit gets the first result, the other the second.
template <class Op> DEVICE float shuffle_reduce(float first, float second, u32 bit) {
  bool upper = lane_id() & bit;
  return Op::combine(upper ? second : first, __shfl_xor_sync(ALL_LANES, upper ? first : second, bit));
}

// The group that starts at row s has its slots from s / SUBTILE + group on, so no two groups share one.
DEVICE u32 row_slot(const ThreadCoord& coord) { return coord.tile.row / SUBTILE + coord.top / SUBTILE + coord.tile.group; }
DEVICE u32 col_set(const ThreadCoord& coord) { return coord.tile.col / WG_TILE_COLS * 4 + coord.warp; }

// The lane's number, read afresh, so that addresses made from it cannot be hoisted out of the loop. There they would
// take registers that the accumulators need.
DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

template <class Op, int COUNT>
struct Partials {
  float values[COUNT];
  DEVICE Partials() { reset(); }
  DEVICE void reset() {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) values[at] = Op::identity();
  }
  // Invalid elements are left out by a select: multiplying them by 0 would let NaN through.
  DEVICE void accumulate(int at, bool is_valid, float value) {
    values[at] = where(is_valid, Op::combine(values[at], value), values[at]);
  }
};

// Onto `[row]`, flushed after each fragment. Its slots are [col set][row].
template <class Op>
struct RowReduction : Partials<Op, 4> {
  DEVICE void add(const ThreadCoord& coord, int i, float value) {
    this->accumulate(i / 4 * 2 + i % 2, coord.has_col(i), value);
  }
  DEVICE void flush(const ThreadCoord& coord, float* to) {
    const float* values = this->values;
    float result = shuffle_reduce<Op>(shuffle_reduce<Op>(shuffle_reduce<Op>(values[0], values[2], 16), shuffle_reduce<Op>(values[1], values[3], 16), 8), 4);
    u32 lane = lane_id(), below = coord.top + lane / 16 * 8 + lane % 4 * 2 + lane / 8 % 2, row = coord.tile.row + below;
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
    float result = this->values[0];
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) result = shuffle_reduce<Op>(result, bit);
    if (lane_id() == 0 && coord.tile.col < coord.p.cols)
      store_partial<Op>(to, SLOTS ? coord.p.col_sets : 1, row_slot(coord), BY_GROUP * coord.tile.group, SLOTS * col_set(coord), result);
    this->reset();
  }
};
