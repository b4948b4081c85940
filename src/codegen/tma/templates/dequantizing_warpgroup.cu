{{> dequantizers}}

struct Policy : DefaultPolicy {
  using Barriers = ExtraWarpgroupBarriers;
  static constexpr bool HAS_EXTRA_WARPGROUP = true;
  static constexpr u32 FULL_ARRIVALS = 1 + 4;  // and each dequantising warp
};

{{> pipeline}}

// ---- An extra warpgroup writes the quantised operands into each stage as bf16 ----
//
// An MMA reads a stage as TMA does, so a proxy fence must come between. Without WRITERS_FENCE, the consumers run it.

template <bool WRITERS_FENCE> DEVICE void dequantize_tile(const Operands& operands, const Problem& p, const WorkTile& work, u32 rank) {
  const Dequantizers dequantizers(operands.quantized, p, work.wg_tile(rank, 0), work.start, work.k_tiles(p), SHARED.queue);
#pragma unroll 1
  for (u32 k_tile = 0; k_tile < QUEUED_K_TILES - 1; ++k_tile) dequantizers.prefetch(k_tile), cp_async_commit();
  for_stages(p, work, [&](u32 k_tile, u32 stage, u32 offset) {
    cp_async_wait<QUEUED_K_TILES - 2>();
    dequantizers.dequantize(k_tile, smem_address(SHARED.pipeline + offset), work.height(), [&] {
      dequantizers.prefetch(k_tile + QUEUED_K_TILES - 1), cp_async_commit();
      SHARED.barriers.wait_vacant(stage);
    });
    if (WRITERS_FENCE) fence_proxy_async();
    __syncwarp();
    if (elect_one()) mbarrier_arrive(full_barrier(stage));
  });
  cp_async_wait<0>();  // the zeros prefetched past the last k-tile must not land on the next tile's values
}

template <bool WRITERS_FENCE> DEVICE void dequantize(const Operands& operands, const Problem& p, u32 rank) {
  for (u32 number = 0;; ++number) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) return;
    dequantize_tile<WRITERS_FENCE>(operands, p, work, rank);
  }
}
