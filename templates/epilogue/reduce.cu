// ---- Reductions ----
//
// A thread folds its elements in order, and lanes meet in a fixed tree. Both depend on the place in the problem alone,
// never on the tile. Only the last step, `deposit`, knows about determinism.

constexpr bool SLOTS = {{slots}};  // each partial result has a slot of its own; otherwise they meet through atomics

struct Sum {
  static DEVICE float nothing() { return 0.0f; }
  static DEVICE float of(float a, float b) { return a + b; }
  static DEVICE float of(float total, float a, float b) { return fmaf(a, b, total); }
  static DEVICE void atomically(float* total, float value) { atomicAdd(total, value); }
};

struct Amax {
  static DEVICE float nothing() { return -INF; }
  static DEVICE float of(float a, float b) { return maximum(a, b); }
  // Positive floats, and NaN above them, order as signed integers. Negative ones order as unsigned, in reverse.
  static DEVICE void atomically(float* total, float value) {
    if (__float_as_int(value) >= 0) atomicMax(reinterpret_cast<i32*>(total), __float_as_int(value));
    else atomicMin(reinterpret_cast<u32*>(total), __float_as_uint(value));
  }
};

// Slots and results are both lines of `width`.
template <class Op> DEVICE void deposit(float* to, u32 width, u32 slot_line, u32 result_line, u32 at, float value) {
  if constexpr (SLOTS) *advanced(to + times(slot_line, width), at) = value;
  else Op::atomically(advanced(to + times(result_line, width), at), value);
}

// Combines across the two lanes that differ in `bit`.
template <class Op> DEVICE float meet(float value, u32 bit) { return Op::of(value, __shfl_xor_sync(ALL_LANES, value, bit)); }
// The same for two values with one shuffle: the lane without the bit gets the first result, the other the second.
template <class Op> DEVICE float meet(float first, float second, u32 bit) {
  bool upper = lane_id() & bit;
  return Op::of(upper ? second : first, __shfl_xor_sync(ALL_LANES, upper ? first : second, bit));
}

// The group that starts at row s has its slots from s / SUBTILE + group on, so no two groups share one.
DEVICE u32 row_slot(const Site& site) { return site.tile.row / SUBTILE + site.top / SUBTILE + site.tile.group; }
DEVICE u32 col_set(const Site& site) { return site.tile.col / TILE_COLS * 4 + site.warp; }

// The lane's number, read afresh. Addresses made from it cannot be lifted out of the loop, where they would hold
// registers that the accumulators need.
DEVICE u32 fresh_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

template <class Op, int COUNT>
struct Partials {
  float held[COUNT];
  DEVICE Partials() { reset(); }
  DEVICE void reset() {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) held[at] = Op::nothing();
  }
  // By selection: multiplying by 0 would let NaN through.
  template <class... Factors> DEVICE void fold(int at, bool counts, Factors... factors) {
    held[at] = where(counts, Op::of(held[at], factors...), held[at]);
  }
};

// Onto `[row]`, flushed after each fragment. Its slots are [col set][row].
template <class Op>
struct OntoRow : Partials<Op, 4> {
  template <class... Factors> DEVICE void add(const Site& site, int i, Factors... factors) {
    this->fold(i / 4 * 2 + i % 2, site.has_col(i), factors...);
  }
  DEVICE void flush(const Site& site, float* to) {
    const float* held = this->held;
    float total = meet<Op>(meet<Op>(meet<Op>(held[0], held[2], 16), meet<Op>(held[1], held[3], 16), 8), 4);
    u32 lane = lane_id(), below = site.top + lane / 16 * 8 + lane % 4 * 2 + lane / 8 % 2, row = site.tile.row + below;
    bool counts = !(lane & 4) && below < site.tile.rows && site.tile.col < site.p.cols;
    if (counts) deposit<Op>(to, site.p.rows, col_set(site), 0, row, total);
    this->reset();
  }
};

// Onto one half of `[group, col]` or `[col]`, flushed after each subtile. Its slots are [row slot][position].
template <class Op, bool BY_GROUP, u32 HALVES, u32 HALF>
struct OntoCol : Partials<Op, 2 * UNITS> {
  template <class... Factors> DEVICE void add(const Site& site, int i, Factors... factors) {
    this->fold(2 * site.unit + i / 2 % 2, site.has_row(i), factors...);
  }
  DEVICE void flush(const Site& site, float* to) {
    const float* held = this->held;
    float total = meet<Op>(held[0], held[1], 1);
    if constexpr (UNITS == 2) total = meet<Op>(total, meet<Op>(held[2], held[3], 1), 2);
    else total = meet<Op>(total, 2);
    u32 lane = fresh_lane(), unit = lane / 2 % 2, col = site.tile.col + unit * UNIT_COLS + site.octet(lane % 2) * 8 + lane / 4;
    u32 width = HALVES * site.p.cols, at = HALVES == 1 ? col : position(site.p.cols, col, HALF);
    if (unit < UNITS && col < site.p.cols) deposit<Op>(to, width, row_slot(site), BY_GROUP * site.tile.group, at, total);
    this->reset();
  }
};

// Onto `[group]` or a single number, flushed after each subtile. Its slots are [row slot][col set].
template <class Op, bool BY_GROUP>
struct OntoWhole : Partials<Op, 1> {
  template <class... Factors> DEVICE void add(const Site& site, int i, Factors... factors) {
    this->fold(0, site.has_row(i) && site.has_col(i), factors...);
  }
  DEVICE void flush(const Site& site, float* to) {
    float total = this->held[0];
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) total = meet<Op>(total, bit);
    if (lane_id() == 0 && site.tile.col < site.p.cols)
      deposit<Op>(to, SLOTS ? site.p.col_sets : 1, row_slot(site), BY_GROUP * site.tile.group, SLOTS * col_set(site), total);
    this->reset();
  }
};
