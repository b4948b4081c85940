// ---- The products ----
//
// A warp holds 16 columns of each half of its warpgroup's panel, by all the rows. It multiplies a *slice* of 16 along
// the depth at a time, and a *beat* is one slice of one block of 16 rows.

constexpr u32 SLICE = 16, SLICES = DEPTH / SLICE;

DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }
DEVICE Tile own_part(const Tile& tile) { return {tile.group, tile.col + own_panel() * TILE_COLS, tile.row, tile.rows}; }

using Block = u32[4];  // 16 along M or N, by a slice
using Columns = Block[2];

// A 16 x 8 product. Its four results lie as they do in wgmma's accumulators.
DEVICE void mma(float* d, const Block& a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{dtype}}.{{dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <u32 LENGTH>
DEVICE void multiply_beat(float (&acc)[2][LENGTH], u32 block, const Columns& a, const Block& b) {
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
  Reader<ROWS_TRANSPOSED> rows;
  u32 stage = 0;

  DEVICE Cursor(u32 ring, u32 warp)
      : panels(ring + own_panel() * PANEL_BYTES, warp, lane_id() / 8 % 2, lane_id() / 16),
        rows(ring + PANELS * PANEL_BYTES, 0, lane_id() / 16, lane_id() / 8 % 2) {}
  DEVICE void read_columns(u32 slice, Columns& to) const { panels.read(stage, 0, slice, to[0]), panels.read(stage, 4, slice, to[1]); }
  DEVICE void read_rows(u32 slice, u32 block, Block& to) const { rows.read(stage, block, slice, to); }
  DEVICE u32 vacant() const { return stage ? stage - STAGE_BYTES : (STAGES - 1) * STAGE_BYTES; }
  DEVICE void advance() { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
};
