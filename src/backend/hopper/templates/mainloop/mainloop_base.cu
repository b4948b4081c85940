// ---- What the mainloops share ----

// wgmma's descriptor of an operand in shared memory. Its fields count in 16 bytes.
template <bool MN_MAJOR>
struct Descriptor {
  static constexpr u64 LINE = MN_MAJOR ? ATOM * 2 : 128;            // bytes, and the width of the swizzle
  static constexpr u64 K_STEP = (MN_MAJOR ? 16 * LINE : 32) / 16;  // from one k-step to the next
  static constexpr u64 LEADING_OFFSET = MN_MAJOR ? ATOM_BYTES / 16 : 1, STRIDE_OFFSET = 8 * LINE / 16, SWIZZLE = 128 / LINE;
  static constexpr u64 FIXED = LEADING_OFFSET << 16 | STRIDE_OFFSET << 32 | SWIZZLE << 62;
  static DEVICE u64 at(const char* shared) { return smem_address(shared) % (1 << 18) / 16 | FIXED; }
};
using DescriptorA = Descriptor<A_MN_MAJOR>;
using DescriptorB = Descriptor<B_MN_MAJOR>;

// A consumer warp has finished with a stage. It tells every block of the cluster, as they all write to it.
DEVICE void release(const Problem& p, u32 stage) {
  if (lane_id() < p.cluster) mbarrier_arrive_at(lane_id(), SHARED.barriers.empty[stage % STAGES]);
}

// One consumer warp's view of a tile, and the defaults of the interface.
struct MainloopBase {
  struct ScaleProducer {
    DEVICE ScaleProducer(const Operands&, const Problem&, const WorkTile&, u32) {}
    DEVICE void load(const Problem&, const WorkTile&, u32, u32, const char*) const {}
  };

  const Operands& operands;
  const Problem& p;
  const WorkTile& work;
  const Tile& tile;  // the consumer's warpgroup tile
  u32 consumer, warp;

  DEVICE MainloopBase(const Operands& operands, const Problem& p, const WorkTile& work, const Tile& tile, u32 consumer, u32 warp)
      : operands(operands), p(p), work(work), tile(tile), consumer(consumer), warp(warp) {}
  static DEVICE void extra_warpgroup(const Operands&, const Problem&, u32, u32) {}
};
