{{> shared_memory}}

// ---- The 16-bit mainloop: one chain of accumulators, in ascending order of K ----
//
// Every other instruction takes issue slots from the MMAs, and nearly all the registers are accumulators. So the loop over
// k-tiles has no branch, and few addresses live through it.

struct Mainloop {
  using Accumulators = ::Accumulators;

  static constexpr i32 LEAD = (STAGES - 1) * BLOCK_K;  // how far along K the loader is ahead of the MMAs
  const Operands& operands;
  const Problem& p;
  const WorkTileInfo& work;
  u32 pipeline, warp;

  template <class Meanwhile> DEVICE void mma(Accumulators& acc, Meanwhile meanwhile) const {
    Loader loader(operands, p, work, pipeline, 0, uniform(whole_k(operands, p, work)));
#pragma unroll 1
    for (u32 stage = 0; stage < STAGES - 1; ++stage) loader.load(stage * STAGE_BYTES, MAX_ROWS, 0, 1), loader.end_stage();
    meanwhile();
    clear(acc);
    cp_async_wait<STAGES - 2>(), __syncthreads();

    StageReader reader(pipeline, warp);
    mma_whole_k_tiles(acc, loader, reader, uniform(work.tile.rows));

    // The rest goes a k-step at a time: a short last k-tile, which is loaded already, or k-tiles with EDGE chunks.
    const u32 whole = whole_k(operands, p, work), k = k_of(p, work);
#pragma unroll 1
    for (u32 done = whole - (loader.k_left + LEAD); done < k; done += MMA_K) {
      if (done >= whole && done % BLOCK_K == 0) {
        __syncthreads();
        Loader(operands, p, work, pipeline, done, k).load_with_edges(reader.stage);
        cp_async_commit(), cp_async_wait<0>(), __syncthreads();
      }
      mma_k_step(acc, reader, done / MMA_K % K_STEPS);
    }
  }

  static DEVICE auto fragments(const Accumulators& acc) {
    return [&acc](Fragment& to, u32 index) { pick_fragment(to, acc, index); };
  }

 private:
  // Runs while k-tiles have all their k-steps. Operands are read into registers a few blocks ahead, across stages too, so
  // the barrier between two stages comes while there are still MMAs to issue.
  template <u32 HEIGHT = MAX_ROWS>
  static DEVICE void mma_whole_k_tiles(Accumulators& acc, Loader& loader, StageReader& reader, u32 rows) {
    // Each height gets a loop without branches.
    if constexpr (HEIGHT > HEIGHT_STEP)
      if (rows <= HEIGHT - HEIGHT_STEP) return mma_whole_k_tiles<HEIGHT - HEIGHT_STEP>(acc, loader, reader, rows);

    constexpr u32 BLOCKS = HEIGHT / 16, COUNT = K_STEPS * BLOCKS;
    constexpr u32 AHEAD = BLOCKS < 3 ? BLOCKS : WGRAD ? 3 : 2;  // a row GEMM has no registers for a third
    // A share of a stage's copies is issued every fourth block. With two stages they are needed soon, so the shares are few.
    constexpr u32 SHARES = STAGES > 2 ? BLOCKS : ceil_div(BLOCKS, 4);
    OperandA a[2];
    Operand b[4];
    auto read = [&](u32 i) {
      const u32 k_step = i / BLOCKS, block = i % BLOCKS;
      if (block == 0) reader.read_a(k_step, a[k_step % 2]);
      reader.read_b(k_step, block, b[i % 4]);
    };
#pragma unroll
    for (u32 i = 0; i < AHEAD; ++i) read(i);
#pragma unroll 1
    while (loader.k_left + LEAD > i32(BLOCK_K - MMA_K)) {
#pragma unroll
      for (u32 i = 0; i < COUNT; ++i) {
        if (i % 4 == 0) loader.load(reader.vacant(), HEIGHT, i / 4, SHARES);
        if (i + AHEAD == COUNT) loader.end_stage(), cp_async_wait<STAGES - 2>(), __syncthreads(), reader.advance();
        read((i + AHEAD) % COUNT);
        mma_block(acc, i % BLOCKS, a[i / BLOCKS % 2], b[i % 4]);
      }
    }
  }

  static DEVICE void mma_k_step(Accumulators& acc, const StageReader& reader, u32 k_step) {
    OperandA a;
    reader.read_a(k_step, a);
#pragma unroll
    for (u32 block = 0; block < MAX_ROWS / 16; ++block) {
      Operand b;
      reader.read_b(k_step, block, b);
      mma_block(acc, block, a, b);
    }
  }
};
