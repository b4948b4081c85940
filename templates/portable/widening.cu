// ---- The mainloop with quantised operands: two stages, of which one is multiplied while the other's codes come ----

// Multiplies the cursor's stage, a fragment at a time. With float32 scales, each stage's sum is promoted.
DEVICE void multiply_stage(Accumulators& acc, const Cursor& cursor, u32 table, u32 warp, u32 rows) {
  Columns a[SLICES];
#pragma unroll
  for (u32 slice = 0; slice < SLICES; ++slice) cursor.read_columns(slice, a[slice]);
{{#if (eq promotes true)}}
  const ColumnScales of_cols(table, own_panel(), warp);
{{/if}}
#pragma unroll
  for (u32 block = 0; block < MAX_ROWS / 16; ++block) {
    if (16 * block >= rows) break;
    Block b[SLICES];
#pragma unroll
    for (u32 slice = 0; slice < SLICES; ++slice) cursor.read_rows(slice, block, b[slice]);
{{#if (eq promotes true)}}
    Fragment partial = {};
#pragma unroll
    for (u32 slice = 0; slice < SLICES; ++slice) multiply_beat(partial, 0, a[slice], b[slice]);
    RowScales of_rows;
    of_rows.load(table, block);
#pragma unroll
    for (u32 half = 0; half < 2; ++half) promote(acc[half] + 8 * block, partial[half], of_cols.of[half], of_rows);
{{else}}
#pragma unroll
    for (u32 slice = 0; slice < SLICES; ++slice) multiply_beat(acc, block, a[slice], b[slice]);
{{/if}}
  }
}

// `meanwhile` runs while the first stage is on its way.
template <class Meanwhile>
DEVICE void multiply(Accumulators& acc, const Operands& operands, const Problem& p, const Job& job, u32 ring, Wideners::Queue& queue,
                     u32 warp, Meanwhile meanwhile) {
  const Tile part = own_part(job.tile);
  const u32 steps = ceil_div(depth_of(p, job), DEPTH);
  const Wideners wideners(operands.quantized, p, part, job.start, steps, queue);
  Loader loader(operands, p, job, ring, 0, p.k);
  auto fetch = [&](u32 step, u32 stage) {
    wideners.fetch(step);
#pragma unroll
    for (u32 box = 0; box < Loader::boxes(MAX_ROWS); ++box)
      if (!(box < Loader::PANEL_BOXES ? WIDENS_PANELS : WIDENS_ROWS)) loader.load_box(FRAYED, stage, box);
{{#if (eq promotes true)}}
    if (threadIdx.x < 32) Tables(operands.quantized, p, job.tile, job.start).fill(ring + stage + STAGE_BYTES - TABLE_BYTES, step * DEPTH / 128);
{{/if}}
    loader.end_stage();
  };
  if (steps) fetch(0, 0);
  meanwhile();
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;

  Cursor cursor(ring, warp);
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step, cursor.advance()) {
    const u32 stage = ring + cursor.stage;
    wait_for_copies<0>(), wideners.widen(step, stage, part.rows, [] {}), __syncthreads();
    if (step + 1 < steps) fetch(step + 1, cursor.vacant());
    multiply_stage(acc, cursor, stage + STAGE_BYTES - TABLE_BYTES, warp, part.rows);
  }
}
