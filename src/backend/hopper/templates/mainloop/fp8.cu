// ---- What the FP8 mainloops share ----
//
// The tensor cores keep too few bits for a long sum in FP8. So each k-tile has partial sums of its own, which are then
// *promoted*: scaled, and added to the accumulators. The including file defines `Partial`, and PARTIALS from EIGHT.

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
