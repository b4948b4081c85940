// ---- What a consumer needs for its products ----

// How wgmma finds an operand in shared memory. Its fields count in 16 bytes.
template <bool TRANSPOSED>
struct Descriptor {
  static constexpr u64 ROW = TRANSPOSED ? ATOM * 2 : 128;          // bytes, and the width of the swizzle
  static constexpr u64 SLICE = (TRANSPOSED ? 16 * ROW : 32) / 16;  // from one instruction's depth to the next
  static constexpr u64 BETWEEN_ATOMS = TRANSPOSED ? ATOM_BYTES / 16 : 1, BETWEEN_EIGHT_ROWS = 8 * ROW / 16, SWIZZLE = 128 / ROW;
  static constexpr u64 FIXED = BETWEEN_ATOMS << 16 | BETWEEN_EIGHT_ROWS << 32 | SWIZZLE << 62;
  static DEVICE u64 at(const char* shared) { return address(shared) % (1 << 18) / 16 | FIXED; }
};
using Panel = Descriptor<PANELS_TRANSPOSED>;
using Rows = Descriptor<ROWS_TRANSPOSED>;

// Taking turns, a consumer multiplies while the other finishes its tile.
DEVICE void await_turn(u32 consumer) {
  if (TURNS > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
}
DEVICE void give_turn(u32 consumer) {
  if (TURNS > 1) asm volatile("bar.arrive %0, 256;" ::"r"(1 + consumer) : "memory");
}
DEVICE void release(const Problem& p, u32 stage) {
  if (lane_id() < p.cluster) arrive_at(lane_id(), SHARED.empty[stage % STAGES]);
}
