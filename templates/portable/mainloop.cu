// ---- The mainloop: one chain of accumulators, in ascending order ----
//
// Every instruction beside the products takes time from them, and nearly all the registers are accumulators. So the
// loop over stages has no branch, and few addresses live through it.

// The depth by which the loader leads the products.
constexpr i32 LEAD = (STAGES - 1) * DEPTH;

// Multiplies the loader's stages, as long as they have all their slices. Registers are read some beats ahead, across
// stages too, so the barrier between two stages comes while there are still products to issue.
template <u32 HEIGHT = MAX_ROWS>
DEVICE void multiply_stages(Accumulators& acc, Loader& loader, Cursor& cursor, u32 rows) {
  // Each height gets a loop without branches.
  if constexpr (HEIGHT > STEP)
    if (rows <= HEIGHT - STEP) return multiply_stages<HEIGHT - STEP>(acc, loader, cursor, rows);

  constexpr u32 BLOCKS = HEIGHT / 16, BEATS = SLICES * BLOCKS;
  constexpr u32 AHEAD = BLOCKS < 3 ? BLOCKS : WGRAD ? 3 : 2;  // a row GEMM has no registers for a third
  // A share of a stage's copies goes out every fourth beat. With two stages they are needed soon, so the shares are few.
  constexpr u32 SHARES = STAGES > 2 ? BLOCKS : ceil_div(BLOCKS, 4);
  Columns a[2];
  Block b[4];
  auto read_beat = [&](u32 beat) {
    const u32 slice = beat / BLOCKS, block = beat % BLOCKS;
    if (block == 0) cursor.read_columns(slice, a[slice % 2]);
    cursor.read_rows(slice, block, b[beat % 4]);
  };
#pragma unroll
  for (u32 beat = 0; beat < AHEAD; ++beat) read_beat(beat);
#pragma unroll 1
  while (loader.left + LEAD > i32(DEPTH - SLICE)) {
#pragma unroll
    for (u32 beat = 0; beat < BEATS; ++beat) {
      if (beat % 4 == 0) loader.load(cursor.vacant(), HEIGHT, beat / 4, SHARES);
      if (beat + AHEAD == BEATS) loader.end_stage(), wait_for_copies<STAGES - 2>(), __syncthreads(), cursor.advance();
      read_beat((beat + AHEAD) % BEATS);
      multiply_beat(acc, beat % BLOCKS, a[beat / BLOCKS % 2], b[beat % 4]);
    }
  }
}

DEVICE void multiply_slice(Accumulators& acc, const Cursor& cursor, u32 slice) {
  Columns a;
  cursor.read_columns(slice, a);
#pragma unroll
  for (u32 block = 0; block < MAX_ROWS / 16; ++block) {
    Block b;
    cursor.read_rows(slice, block, b);
    multiply_beat(acc, block, a, b);
  }
}

// `meanwhile` runs while the first stages are on their way.
template <class Meanwhile>
DEVICE void multiply(Accumulators& acc, const Operands& operands, const Problem& p, const Job& job, u32 ring, u32 warp, Meanwhile meanwhile) {
  Loader loader(operands, p, job, ring, 0, uniform(whole_depth(operands, p, job)));
#pragma unroll 1
  for (u32 stage = 0; stage < STAGES - 1; ++stage) loader.load(stage * STAGE_BYTES, MAX_ROWS, 0, 1), loader.end_stage();
  meanwhile();
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;
  wait_for_copies<STAGES - 2>(), __syncthreads();

  Cursor cursor(ring, warp);
  multiply_stages(acc, loader, cursor, uniform(job.tile.rows));

  // The rest goes a slice at a time: a short last stage, which is in the ring, or stages with FRAYED chunks.
  const u32 whole = whole_depth(operands, p, job), depth = depth_of(p, job);
#pragma unroll 1
  for (u32 done = whole - (loader.left + LEAD); done < depth; done += SLICE) {
    if (done >= whole && done % DEPTH == 0) {
      __syncthreads();
      Loader(operands, p, job, ring, done, depth).load_frayed(cursor.stage);
      commit_copies(), wait_for_copies<0>(), __syncthreads();
    }
    multiply_slice(acc, cursor, done / SLICE % SLICES);
  }
}
