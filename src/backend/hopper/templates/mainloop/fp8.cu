// ---- What the FP8 mainloops share ----
//
// The tensor cores keep too few bits for a long sum in FP8. So each k-tile has partial sums of its own, and those of one
// half are promoted while the next half is multiplied. The including file defines `Partial`, and PARTIALS from EIGHT.

#define ONE(n) "+f"(partial[n])
#define EIGHT(n) ONE(n), ONE(n + 1), ONE(n + 2), ONE(n + 3), ONE(n + 4), ONE(n + 5), ONE(n + 6), ONE(n + 7)

// Waits until at most PENDING groups of wgmma are in flight, after which `partial` may be read.
template <int PENDING> DEVICE void wgmma_wait(Partial& partial) {
  static_assert(PENDING <= 1);
  if constexpr (PENDING) asm volatile("wgmma.wait_group.sync.aligned 1;" : PARTIALS :: "memory");
  else asm volatile("wgmma.wait_group.sync.aligned 0;" : PARTIALS :: "memory");
}
// Stops the compiler from moving the arithmetic that made these sums past a later wait.
DEVICE void fence_operands(Partial& partial) { asm volatile("" : PARTIALS); }

// After TMA, each of the producer's lanes copies its share of the scales to the table at the stage's `end`.
struct Fp8ScaleProducer {
  ScaleLoader scales;

  DEVICE Fp8ScaleProducer(const Operands& operands, const Problem& p, const WorkTile& work, u32 rank)
      : scales(operands.quantized, p, work.wg_tile(rank, 0), work.start) {}

  DEVICE void load(const Problem& p, const WorkTile& work, u32 k_tile, u32 stage, const char* end) const {
    // The k-tiles of padding repeat the last scales.
    scales.load(smem_address(end - SCALE_BYTES), min(k_tile, (max(work.k(p), 1) - 1) / BLOCK_K));
    cp_async_mbarrier_arrive(full_barrier(stage));
  }
};
