// ---- The mainloop: one chain of accumulators, in ascending order ----

// A 16 x 8 product. Its four results lie as they do in wgmma's accumulators.
DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{dtype}}.{{dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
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
  constexpr u32 SLICES = DEPTH / 16;
  constexpr u32 SHARES = STAGES > 2 ? SLICES : 1;  // a stage's copies are spread among the products, unless they are needed at once
  Loader loader(operands, p, job);
  const u32 steps = ceil_div(loader.left, DEPTH), low = lane_id() / 8 % 2, high = lane_id() / 16;
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage, loader.end_stage()) {
    if (loader.is_whole()) loader.load(WHOLE, true, ring + stage * STAGE_BYTES, MAX_ROWS, 0, 1);
    else if (loader.left > 0) loader.load_ragged(ring + stage * STAGE_BYTES);
  }
  meanwhile();
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;
  wait_for_copies<STAGES - 2>(), __syncthreads();

  // A *beat* is one slice of one block of 16 rows. Registers are loaded some beats ahead, across stages too, so the
  // barrier between two stages comes while there are still products to issue.
  for_height(job.tile.rows, [&](u32 height) __attribute__((always_inline)) {
    const u32 blocks = height / 16, beats = SLICES * blocks, ahead = blocks < 3 ? blocks : 3;
    u32 a[2][2][4], b[4][4], stage = ring, vacant = ring + (STAGES - 1) * STAGE_BYTES;
    auto load_beat = [&](u32 beat) {
      const u32 slice = beat / blocks, panel = stage + own_panel() * PANEL_BYTES;
      if (beat % blocks == 0) {
        load_block<PANELS_TRANSPOSED>(panel, warp, slice, low, high, a[slice % 2][0]);
        load_block<PANELS_TRANSPOSED>(panel + PANEL_BYTES / 2, warp, slice, low, high, a[slice % 2][1]);
      }
      load_block<WGRAD>(stage + PANELS * PANEL_BYTES, beat % blocks, slice, high, low, b[beat % 4]);
    };
#pragma unroll
    for (u32 beat = 0; beat < ahead; ++beat) load_beat(beat);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
      const bool is_whole = loader.is_whole();
      if (!is_whole && loader.left > 0) loader.load_ragged(vacant);
#pragma unroll
      for (u32 beat = 0; beat < beats; ++beat) {
        const u32 slice = beat / blocks, block = beat % blocks;
        if (block == 0 && slice < SHARES) loader.load(WHOLE, is_whole, vacant, height, slice, SHARES);
        if (beat + ahead == beats) {
          loader.end_stage(), wait_for_copies<STAGES - 2>(), __syncthreads();
          vacant = stage, stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
        }
        load_beat((beat + ahead) % beats);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) mma(acc[i / 2] + 8 * block + i % 2 * 4, a[slice % 2][i / 2], b[beat % 4][i % 2 * 2], b[beat % 4][i % 2 * 2 + 1]);
      }
    }
  });
}
