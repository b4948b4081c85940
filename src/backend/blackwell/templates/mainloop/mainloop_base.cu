{{> descriptors}}

{{> accumulator_buffers}}

// ---- What the mainloops share: the MMAs ----
//
// A consumer makes a `Mainloop` for each tile. Beside what is here, that has:
//
//   mma()                 multiplies the tile
//   fragment(to, index)   gives the epilogue one fragment of the product

struct MainloopBase {
  struct ScaleProducer {  // the producer adds nothing to TMA's loads
    DEVICE ScaleProducer(const Operands&, const Problem&, const WorkTile&, u32) {}
    DEVICE void load(const Problem&, const WorkTile&, u32, u32, const char*) const {}
  };
  static DEVICE void extra_warpgroup(const Operands&, const Problem&, u32, u32) {}

  const Operands& operands;
  const Problem& p;
  const WorkTile& work;
  const Tile& tile;  // the consumer's warpgroup tile
  AccumulatorBuffers& buffers;
  u32 offset;        // where the last stage that was issued ends

  DEVICE MainloopBase(const Operands& operands, const Problem& p, const WorkTile& work, const Tile& tile, AccumulatorBuffers& buffers)
      : operands(operands), p(p), work(work), tile(tile), buffers(buffers), offset(work.offset) {}

  // Starts the product of the k-tiles from `first` to `end`, in the next buffer. After the tile's last, in ping-pong, the
  // other consumer may start. All of the consumer calls this, and its first warp does the work.
  DEVICE void issue(u32 first, u32 end) {
    if (buffers.warp == 0) {
      const u32 buffer = buffers.address(buffers.issued), bytes = stage_bytes(work.height());
#pragma unroll 1
      for (u32 k_tile = first; k_tile < end; ++k_tile, offset += bytes) {
        if (offset + bytes > PIPELINE_BYTES) offset = 0;
        issue_k_tile(buffer, work.stage + k_tile, k_tile > first);
      }
      tcgen05_commit(smem_address(&buffers.multiplied(buffers.issued++)));
    }
    if (end == work.k_tiles(p)) order_arrive(buffers.consumer ^ 1);
  }

 private:
  // Columns past the product's edge are not loaded. They are multiplied all the same, and reach only their own lanes.
  DEVICE void issue_k_tile(u32 buffer, u32 stage, bool accumulates) const {
    const u32 start = smem_address(SHARED.pipeline + offset), a = start + buffers.consumer % WG_TILES * A_BYTES, b = start + WG_TILES * A_BYTES;
    const u32 instruction = instruction_descriptor(work.height());
    wait_full(stage);
    tcgen05_fence_after_thread_sync();
#pragma unroll
    for (u32 k_step = 0; k_step < BLOCK_K / K_STEP; ++k_step)
      tcgen05_mma_f16(buffer, DescriptorA::at(a, k_step), DescriptorB::at(b, k_step), instruction, accumulates || k_step);
    release(stage);
  }

  // Once the MMAs have read the stage, this tells every block of the cluster, as they all write to it.
  DEVICE void release(u32 stage) const {
    const u32 empty = smem_address(&SHARED.barriers.empty[stage % STAGES]);
    if (p.cluster == 1) tcgen05_commit(empty);
    else tcgen05_commit_multicast(empty, 0b11);
  }
};
