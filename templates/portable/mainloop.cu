// ---- The mainloop: one chain of accumulators, in ascending order ----
//
// A warp holds 16 columns of each half of its warpgroup's panel, by all the rows. It multiplies a *slice* of 16 along
// the depth at a time, and a *beat* is one slice of one block of 16 rows.
//
// Every instruction beside the products takes time from them, and nearly all the registers are accumulators. So the
// loop over stages has no branch, and few addresses live through it.

constexpr u32 SLICE = 16, SLICES = DEPTH / SLICE;

DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }

using Block = u32[4];  // 16 along M or N, by a slice
using Columns = Block[2];

// A 16 x 8 product. Its four results lie as they do in wgmma's accumulators.
DEVICE void mma(float* d, const Block& a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{dtype}}.{{dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void multiply_beat(Accumulators& acc, u32 block, const Columns& a, const Block& b) {
#pragma unroll
  for (u32 i = 0; i < 4; ++i) mma(acc[i / 2] + 8 * block + i % 2 * 4, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
}

// One lane's place in an operand of the ring. The swizzle turns a step along a line into an exclusive or.
template <bool TRANSPOSED>
struct Reader {
  u32 own;

  // Its blocks count from `first`. `across` and `deep` say which 8 x 8 quarter of each this lane points at.
  DEVICE Reader(u32 operand, u32 first, u32 across, u32 deep) {
    const u32 line = lane_id() % 8;
    own = opaque(operand + (TRANSPOSED ? swizzled(8 * deep + line, 2 * first + across) : swizzled(16 * first + 8 * across + line, deep)));
  }
  DEVICE void read(u32 stage, u32 block, u32 slice, Block& to) const {
    if constexpr (TRANSPOSED) load_transposed((own + stage ^ block % 4 * 32) + block / 4 * ATOM_BYTES + slice * SLICE * 128, to);
    else load_matrices((own + stage ^ slice * 32) + block * 16 * 128, to);
  }
};

// What a warp reads of the current stage.
struct Cursor {
  Reader<PANELS_TRANSPOSED> panels;
  Reader<WGRAD> rows;
  u32 stage = 0;

  DEVICE Cursor(u32 ring, u32 warp)
      : panels(ring + own_panel() * PANEL_BYTES, warp, lane_id() / 8 % 2, lane_id() / 16),
        rows(ring + PANELS * PANEL_BYTES, 0, lane_id() / 16, lane_id() / 8 % 2) {}
  DEVICE void read_columns(u32 slice, Columns& to) const { panels.read(stage, 0, slice, to[0]), panels.read(stage, 4, slice, to[1]); }
  DEVICE void read_rows(u32 slice, u32 block, Block& to) const { rows.read(stage, block, slice, to); }
  DEVICE u32 vacant() const { return stage ? stage - STAGE_BYTES : (STAGES - 1) * STAGE_BYTES; }
  DEVICE void advance() { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
};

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
