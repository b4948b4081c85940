// ---- The loader: what one stage holds ----
//
// First comes A, for each of the block's warpgroup tiles. Then comes B, which the blocks of a cluster share: each loads a
// part and multicasts it. TMA leaves out an operand that is gathered or dequantised.

// A K-major operand lies as lines of 128 bytes. An MN-major one lies in swizzle *atoms* of BLOCK_K lines by ATOM columns.
constexpr u32 ATOM = {{atom}}, ATOM_BYTES = ATOM * BLOCK_K * 2;

// A TMA box has a fixed size. So a K-major B has a map for each height, and A may have one for half a warpgroup tile.
struct Operands {
{{fields.Operands}}
};

// Copies to the same place in each of a cluster's `blocks`. A multicast is only for clusters of two or more.
DEVICE void tma_multicast(u32 blocks, u32 to, const TensorMap& map, u32 inner, u32 outer, Barrier& barrier) {
  if (blocks == 1)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(smem_address(&barrier)), "r"(inner), "r"(outer) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4}], [%2], 3;"
                 ::"r"(to), "l"(&map), "r"(smem_address(&barrier)), "r"(inner), "r"(outer) : "memory");
}
DEVICE void tma_multicast(u32 blocks, u32 to, const TensorMap& map, Coordinates at, Barrier& barrier) {
  if (blocks == 1) return load_box(to, map, at, barrier, EVICT_NORMAL);
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4,%5,%6,%7}], [%2], 3;"
               ::"r"(to), "l"(&map), "r"(smem_address(&barrier)), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}

constexpr u32 USUAL_CLUSTER = DEQUANTIZES_A || DEQUANTIZES_B ? 1 : 2;

// The loads of one stage of one block.
struct StageLoader {
  const TensorMap *a, *b;
  const Problem& p;
  const WorkTile& work;
  u32 rank, matrix, k;
  Barrier& full;

{{#if (eq b_mn_major true)}}
  // Both operands are clipped at the group's end, so the last stage sees zeros past it.
  DEVICE void load_a(u32 col, u32 halves, u32 to) const {
#pragma unroll
    for (u32 atom = 0; atom < 2; ++atom)
      if (atom < halves)
        load_box(to + atom * ATOM_BYTES, a[0], clipped(col + atom * ATOM, 0, work.start + k, work.start + work.size), full, EVICT_NORMAL);
  }

  DEVICE void load_b(u32 blocks, u32 height, u32 to) const {
    const u32 skip = rank * BLOCK_K / 2;
#pragma unroll
    for (u32 atom = 0; atom * ATOM < MAX_ROWS; ++atom)
      if (atom * ATOM < height)
        tma_multicast(blocks, to + atom * ATOM_BYTES + skip * 128, b[0],
              clipped(work.tile.row + atom * ATOM, 0, work.start + k + skip, work.start + work.size), full);
  }
{{else}}
  // With pairs, a warpgroup tile is 64 first halves and then the 64 second halves, so that one thread ends up with both.
  // Only interleaved N-major weights stay mixed, as TMA cannot pull them apart.
  DEVICE void load_a(u32 col, u32 halves, u32 to) const {
    constexpr bool INTERLEAVED = PRODUCT_HALVES == 2 && INTERLEAVE != 0;
    const u32 k_coord = k / Policy::A_VALUES_PER_ELEMENT;
    const CacheHint hint = work.size <= MAX_ROWS ? EVICT_FIRST : EVICT_NORMAL;  // a group of one tile's height reads its weights once
    if (!halves) return;
    if constexpr (A_MN_MAJOR) {
#pragma unroll
      for (u32 atom = 0; atom < 128 / ATOM; ++atom) {
        u32 first = atom * ATOM % WG_TILE_COLS, half = atom * ATOM / WG_TILE_COLS;
        u32 from = INTERLEAVED_N_MAJOR ? 2 * col + atom * ATOM : INTERLEAVED ? position(0, col + first, half) : col + first;
        if (atom * ATOM < 64 * halves)
          load_box(to + atom * ATOM_BYTES, a[0], {from, k, INTERLEAVED ? 0 : half, matrix, 0}, full, hint);
      }
    } else if constexpr (INTERLEAVED) {
      load_box(to, a[0], {k_coord, 0, col / max(INTERLEAVE, 1), 0, matrix}, full, hint);
    } else {
      load_box(to, a[2 - halves], {k_coord, col, 0, 0, matrix}, full, hint);
    }
  }

  DEVICE void load_b(u32 blocks, u32 height, u32 to) const {
    const u32 skip = rank * height / 2;
    tma_multicast(blocks, to + skip * 128, b[height / HEIGHT_STEP - 1], k, work.tile.row + skip, full);
  }
{{/if}}

  // The producer has little time to spare, so a WHOLE tile, which touches no edge, is loaded without a branch. If B is
  // gathered, the barrier expects the half of it that the other block forwards.
  template <bool WHOLE> DEVICE void load(u32 to) const {
    const u32 height = WHOLE && B_MN_MAJOR ? MAX_ROWS : work.height();
    u32 bytes = DEQUANTIZES_B ? 0 : b_bytes(height) >> GATHERS_B;
    if constexpr (!GATHERS_A && !DEQUANTIZES_A) {
#pragma unroll
      for (u32 wg_index = 0; wg_index < WG_TILES; ++wg_index) {
        const u32 col = work.wg_tile(rank, wg_index).col, halves = WHOLE ? 2 : halves_at(p, col);
        load_a(col, halves, to + wg_index * A_BYTES), bytes += halves * A_BYTES / 2;
      }
    }
    if constexpr (!GATHERS_B && !DEQUANTIZES_B) load_b(WHOLE ? USUAL_CLUSTER : p.cluster, height, to + WG_TILES * A_BYTES);
    mbarrier_expect_tx(full, bytes);
  }
};

// The producer warp's TMA loads for one tile.
struct TmaProducer {
  const Operands& operands;
  const Problem& p;
  const WorkTile& work;
  u32 rank;
  bool is_whole;

  DEVICE TmaProducer(const Operands& operands, const Problem& p, const WorkTile& work, u32 rank)
      : operands(operands), p(p), work(work), rank(rank),
        is_whole(p.cluster == USUAL_CLUSTER && halves_at(p, work.wg_tile(rank, WG_TILES - 1).col) == 2 && (!B_MN_MAJOR || work.height() == MAX_ROWS)) {}

  DEVICE void load(u32 k_tile, u32 stage, u32 offset) const {
    if (elect_one()) {
      SHARED.barriers.signal_vacant(stage);
      StageLoader loader{operands.a, operands.b, p, work, rank, WGRAD ? 0 : p.group_index(work.tile.group), k_tile * BLOCK_K, full_barrier(stage)};
{{#if (eq extends_k true)}}
      if (k_tile >= work.operand_k_tiles(p))
        loader.a = operands.factor_a, loader.b = operands.factor_b, loader.matrix = work.tile.group, loader.k -= work.operand_k_tiles(p) * BLOCK_K;
{{/if}}
      if (is_whole) loader.load<true>(smem_address(SHARED.pipeline + offset));
      else loader.load<false>(smem_address(SHARED.pipeline + offset));
    }
  }
};
