// ---- The descriptors of tcgen05.mma ----

constexpr u32 K_STEP = 16;

// An operand in shared memory. Its fields count in 16 bytes.
template <bool MN_MAJOR>
struct MatrixDescriptor {
  static constexpr u64 LINE = MN_MAJOR ? ATOM * 2 : 128;  // bytes, and the width of the swizzle
  static constexpr u64 LEADING_OFFSET = MN_MAJOR ? ATOM_BYTES / 16 : 1;  // from one atom to the next
  static constexpr u64 STRIDE_OFFSET = 8 * LINE / 16;                    // from eight lines to the next eight
  static constexpr u64 VERSION = 1, SWIZZLE = LINE == 128 ? 2 : 4;
  static constexpr u32 K_STEP_BYTES = K_STEP * (MN_MAJOR ? LINE : 2);

  static DEVICE constexpr u64 at(u32 address, u32 k_step) {
    return (address % (1 << 18) + k_step * K_STEP_BYTES) / 16 | LEADING_OFFSET << 16 | STRIDE_OFFSET << 32 | VERSION << 46 | SWIZZLE << 61;
  }
};
using DescriptorA = MatrixDescriptor<A_MN_MAJOR>;
using DescriptorB = MatrixDescriptor<B_MN_MAJOR>;

// The types, layouts and shape of one MMA. An MN-major B is multiplied in whole atoms, as it is loaded.
DEVICE constexpr u32 instruction_descriptor(u32 height) {
  constexpr u32 f16 = 0, bf16 = 1, OPERANDS = {{dtype}}, F32_SUMS = 1, M = 128;
  const u32 n = B_MN_MAJOR ? ceil_div(height, ATOM) * ATOM : height;
  return F32_SUMS << 4 | OPERANDS << 7 | OPERANDS << 10 | A_MN_MAJOR << 15 | B_MN_MAJOR << 16 | n / 8 << 17 | M / 16 << 24;
}
