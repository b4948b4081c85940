// ---- The mainloop: one chain of accumulators, in ascending order ----

// A 16 x 8 product. Its four results lie as they do in wgmma's accumulators.
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{{dtype}}.{{dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads block number `block` of 16 along M or N, by slice number `slice` of 16 along the depth. `across` and `deep` say
// which 8 x 8 quarter of it this lane points at.
template <bool TRANSPOSED>
DEVICE void load_block(u32 operand, u32 block, u32 slice, u32 across, u32 deep, u32 (&words)[4]) {
  const u32 line = lane_id() % 8;
  if constexpr (TRANSPOSED) {
    load_transposed(operand + block / 4 * ATOM_BYTES + slice * BOX_BYTES + swizzled(8 * deep + line, block % 4 * 2 + across), words);
  } else {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(operand + block * BOX_BYTES + swizzled(8 * across + line, 2 * slice + deep)) : "memory");
  }
}

// Calls `body` with the tile's height as a constant, so that each height gets a loop without branches.
template <u32 HEIGHT = MAX_ROWS, class Body>
DEVICE void for_height(u32 rows, Body body) {
  if constexpr (HEIGHT > STEP)
    if (rows <= HEIGHT - STEP) return for_height<HEIGHT - STEP>(rows, body);
  body(HEIGHT);
}

// `meanwhile` runs while the first stages are on their way.
template <class Meanwhile>
DEVICE void multiply(Accumulators& acc, const Operands& operands, const Problem& p, const Job& job, u32 ring, u32 warp, Meanwhile meanwhile) {
  const u32 steps = ceil_div(WGRAD ? job.size : p.k, DEPTH), low = lane_id() / 8 % 2, high = lane_id() / 16;
  Loader loader(operands, p, job);
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage, loader.end_stage())
    if (loader.left > 0) loader.load(RAGGED, true, ring + stage * STAGE_BYTES, MAX_ROWS);
  meanwhile();
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;
  for_height(job.tile.rows, [&](u32 height) __attribute__((always_inline)) {
#pragma unroll 1
    for (u32 step = 0, stage = 0; step < steps; ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) {
      wait_for_copies<STAGES - 2>(), __syncthreads();
      // The stage before this one is free. Its copies are spread among the products, unless they are needed at once.
      constexpr u32 SHARES = STAGES > 2 ? DEPTH / 16 : 1;
      const u32 vacant = ring + (stage ? stage - 1 : STAGES - 1) * STAGE_BYTES;
      const bool is_whole = loader.is_whole();
      if (!is_whole && loader.left > 0) loader.load(RAGGED, true, vacant, height);
      const u32 panel = ring + stage * STAGE_BYTES + own_panel() * PANEL_BYTES, rows = ring + stage * STAGE_BYTES + PANELS * PANEL_BYTES;
#pragma unroll
      for (u32 slice = 0; slice < DEPTH / 16; ++slice) {
        u32 a[2][4], b[4];
        load_block<PANELS_TRANSPOSED>(panel, warp, slice, low, high, a[0]);
        load_block<PANELS_TRANSPOSED>(panel + PANEL_BYTES / 2, warp, slice, low, high, a[1]);
#pragma unroll
        for (u32 block = 0; block < height / 16; ++block) {
          load_block<WGRAD>(rows, block, slice, high, low, b);
#pragma unroll
          for (u32 i = 0; i < 4; ++i) mma(acc[i % 2] + 8 * block + i / 2 * 4, a[i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
        }
        if (slice < SHARES) loader.load(WHOLE, is_whole, vacant, height, slice, SHARES);
      }
      loader.end_stage();
    }
  });
}
