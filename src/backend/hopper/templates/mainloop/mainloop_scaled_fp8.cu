{{> promote}}

struct Policy : DefaultPolicy {
  static constexpr u32 FULL_ARRIVALS = 1 + 32;  // and each of the producer's lanes, for its scales
};

{{> pipeline}}

{{> register_mainloop}}

using Partial = float[MAX_ROWS / 2];
#define PARTIALS {{accumulators}}

{{> fp8}}

// ---- The scaled FP8 mainloop: each column has a scale of its own ----
//
// One half of a warpgroup tile is promoted while the other is multiplied.

{{#each heights}}
#define HALF_{{height}} {{half}}
{{/each}}

#define WGMMA(height, k_step) \
  "add.u32 low, %{{operands.a}}, 2 * " #k_step "; mov.b64 a, {low, %{{operands.fixed}} };" \
  "add.u32 low, %{{operands.b}}, 2 * " #k_step "; mov.b64 b, {low, %{{operands.fixed}} };" \
  "wgmma.mma_async.sync.aligned.m64n" #height "k32.f32.e4m3.e4m3 {" HALF_##height "}, a, b, " #k_step " > 0, 1, 1;"
#define K_TILE(height) \
  asm volatile("{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;" \
               WGMMA(height, 0) WGMMA(height, 1) WGMMA(height, 2) WGMMA(height, 3) "wgmma.commit_group.sync.aligned; }" \
               : PARTIALS : "r"(a), "r"(b), "n"(u32(DescriptorB::FIXED >> 32)) : "memory")

// Starts one k-tile's MMAs for half a warpgroup tile. `a` and `b` are the low words of the descriptors.
template <u32 HEIGHT> DEVICE void wgmma_half(Partial& partial, u32 a, u32 b) {
{{#each heights}}
  if constexpr (HEIGHT == {{height}}) K_TILE({{height}});
{{/each}}
}

// After TMA, each of the producer's lanes copies its share of the scales to the table at the stage's `end`.
struct TableProducer {
  ScaleLoader scales;

  DEVICE TableProducer(const Operands& operands, const Problem& p, const WorkTile& work, u32 rank)
      : scales(operands.quantized, p, work.wg_tile(rank, 0)) {}

  DEVICE void load(const Problem&, const WorkTile&, u32 k_tile, u32 stage, const char* end) const {
    scales.load(smem_address(end - SCALE_BYTES), k_tile);
    cp_async_mbarrier_arrive(full_barrier(stage));
  }
};

struct Mainloop : RegisterMainloop {
  using RegisterMainloop::RegisterMainloop;
  using ScaleProducer = TableProducer;

  // A half without columns is multiplied like any other, from whatever lies in its place.
  DEVICE void mma(Accumulators& acc) const {
    clear(acc);
    mma_k_tiles(acc);
    order_arrive(consumer ^ 1);
  }

 private:
  // There is no time to spare between the MMAs, so each height has a loop without branches.
  template <u32 HEIGHT = MAX_ROWS> DEVICE void mma_k_tiles(Accumulators& acc) const {
    if constexpr (HEIGHT > HEIGHT_STEP)
      if (work.height() < HEIGHT) return mma_k_tiles<HEIGHT - HEIGHT_STEP>(acc);

    constexpr u32 FRAGMENTS = HEIGHT / FRAGMENT_ROWS, BYTES = stage_bytes(HEIGHT);
    const u32 end = work.stage + work.k_tiles(p);
    u32 stage = work.stage, offset = work.offset + BYTES > PIPELINE_BYTES ? 0 : work.offset;
    auto table = [&] { return smem_address(SHARED.pipeline + offset + BYTES - SCALE_BYTES); };
    Partial partials[2] = {};
    RowScales of_rows[FRAGMENTS];
    wait_full(stage);
#pragma unroll
    for (u32 at = 0; at < FRAGMENTS; ++at) of_rows[at].load(table(), at);
#pragma unroll 1
    do {
      const u32 a = DescriptorA::at(SHARED.pipeline + offset + consumer % WG_TILES * A_BYTES);
      const u32 b = DescriptorB::at(SHARED.pipeline + offset + WG_TILES * A_BYTES);
      const ColumnScales of_cols(table(), consumer % WG_TILES, threadIdx.x / 32 % 4);
      wgmma_half<HEIGHT>(partials[0], a, b), wgmma_half<HEIGHT>(partials[1], a + A_BYTES / 2 / 16, b);
      wgmma_wait<1>(partials[0]);
#pragma unroll
      for (u32 at = 0; at < FRAGMENTS; ++at) promote(acc[0] + 8 * at, partials[0] + 8 * at, of_cols.of[0], of_rows[at]);
      fence_operands(acc[0]);
      if (++stage != end) offset = offset + 2 * BYTES > PIPELINE_BYTES ? 0 : offset + BYTES, wait_full(stage);
      wgmma_wait<0>(partials[1]);
      if (stage != end) release(p, stage - 1);
      // Loads from shared memory are slow while wgmma runs, so each scale is loaded as soon as its register is free.
#pragma unroll
      for (u32 at = 0; at < FRAGMENTS; ++at)
        promote(acc[1] + 8 * at, partials[1] + 8 * at, of_cols.of[1], of_rows[at]), of_rows[at].load(table(), at);
    } while (stage != end);
    release(p, end - 1);
  }
};
