// ---- The MMA ----
//
// A warp holds 16 columns of each half of its warpgroup tile, by all the rows. It multiplies one *block* of 16 rows by one
// k-step at a time.

constexpr u32 MMA_K = 16, K_STEPS = BLOCK_K / MMA_K;

DEVICE Tile own_wg_tile(const Tile& tile) { return {tile.group, tile.col + own_wg_index() * WG_TILE_COLS, tile.row, tile.rows}; }

using Operand = u32[4];  // 16 along M or N, by one k-step
using OperandA = Operand[2];

// A 16 x 8 product. Its four results lie as they do in wgmma's accumulators.
DEVICE void mma(float* d, const Operand& a, u32 b0, u32 b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{dtype}}.{{dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <u32 LENGTH>
DEVICE void mma_block(float (&acc)[2][LENGTH], u32 block, const OperandA& a, const Operand& b) {
#pragma unroll
  for (u32 i = 0; i < 4; ++i) mma(acc[i / 2] + 8 * block + i % 2 * 4, a[i / 2], b[i % 2 * 2], b[i % 2 * 2 + 1]);
}

// One lane's address in an operand of a stage. Under the swizzle, moving along a line is an exclusive or.
template <bool MN_MAJOR>
struct SharedIterator {
  u32 own;

  // Its blocks count from `first`. `across` and `along_k` say which 8 x 8 quarter of each block this lane points at.
  DEVICE SharedIterator(u32 operand, u32 first, u32 across, u32 along_k) {
    const u32 line = lane_id() % 8;
    own = opaque(operand + (MN_MAJOR ? swizzled(8 * along_k + line, 2 * first + across) : swizzled(16 * first + 8 * across + line, along_k)));
  }
  DEVICE void read(u32 stage, u32 block, u32 k_step, Operand& to) const {
    if constexpr (MN_MAJOR) ldmatrix_trans((own + stage ^ block % 4 * 32) + block / 4 * ATOM_BYTES + k_step * MMA_K * 128, to);
    else ldmatrix((own + stage ^ k_step * 32) + block * 16 * 128, to);
  }
};

// What a warp reads of the current stage.
struct StageReader {
  SharedIterator<A_MN_MAJOR> a;
  SharedIterator<B_MN_MAJOR> b;
  u32 stage = 0;

  DEVICE StageReader(u32 pipeline, u32 warp)
      : a(pipeline + own_wg_index() * A_BYTES, warp, lane_id() / 8 % 2, lane_id() / 16),
        b(pipeline + WG_TILES * A_BYTES, 0, lane_id() / 16, lane_id() / 8 % 2) {}
  DEVICE void read_a(u32 k_step, OperandA& to) const { a.read(stage, 0, k_step, to[0]), a.read(stage, 4, k_step, to[1]); }
  DEVICE void read_b(u32 k_step, u32 block, Operand& to) const { b.read(stage, block, k_step, to); }
  DEVICE u32 vacant() const { return stage ? stage - STAGE_BYTES : (STAGES - 1) * STAGE_BYTES; }
  DEVICE void advance() { stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES; }
};
