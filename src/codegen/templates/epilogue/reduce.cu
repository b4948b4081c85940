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
// Each quad has a value for each of 16 places along the MMA's N axis, four in each lane. This combines the eight quads',
// and leaves a lane with the result for one place.
template <class Op> DEVICE float reduce_across_quads(const float (&values)[4]) {
  return shuffle_reduce<Op>(shuffle_reduce<Op>(shuffle_reduce<Op>(values[0], values[2], 16), shuffle_reduce<Op>(values[1], values[3], 16), 8), 4);
}
DEVICE u32 place_of_result(u32 lane) { return lane / 16 * 8 + lane % 4 * 2 + lane / 8 % 2; }

template <class Op> DEVICE float reduce_across_warp(float value) {
#pragma unroll
  for (u32 bit = 1; bit < 32; bit *= 2) value = shuffle_reduce<Op>(value, bit);
  return value;
}

// The group that starts at row s has its slots from s / SUBTILE + group on, so no two groups share one.
DEVICE u32 row_slot(const ThreadCoord& coord) { return coord.tile.row / SUBTILE + coord.top / SUBTILE + coord.tile.group; }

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
