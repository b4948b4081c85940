// ---- Barriers and TMA ----

struct alignas(64) TensorMap { u64 opaque[16]; };

// This tells ptxas that one lane acts, so operands stay in uniform registers.
DEVICE bool elect_one() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

DEVICE void named_barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_barrier_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

using Barrier = u64;
DEVICE void mbarrier_init(Barrier& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(&barrier)), "r"(arrivals) : "memory");
}
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void mbarrier_arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(&barrier)) : "memory");
}
DEVICE void mbarrier_expect_tx(Barrier& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(&barrier)), "r"(bytes) : "memory");
}
DEVICE void cp_async_mbarrier_arrive(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(&barrier)) : "memory");
}
// Waits until the barrier has completed its phase number `phase`. Only the parity counts.
DEVICE void mbarrier_wait(Barrier& barrier, u32 phase) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(smem_address(&barrier)), "r"(phase & 1) : "memory");
}
// Whether it has, without waiting.
DEVICE bool mbarrier_test(Barrier& barrier, u32 phase) {
  u32 is_complete;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_complete) : "r"(smem_address(&barrier)), "r"(phase & 1) : "memory");
  return is_complete;
}

// The address of the same shared memory in another block of the cluster.
DEVICE u32 map_to_rank(u32 rank, const void* shared) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(smem_address(shared)), "r"(rank));
  return mapped;
}
DEVICE void mbarrier_arrive_at(u32 rank, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_rank(rank, &barrier)) : "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// TMA coordinates, innermost first. Every tensor map has five dimensions, except that of a K-major B, which has two.
struct Coordinates { u32 a, b, c, d, e; };

// A *clipped* map reads zeros and drops writes from row `end` on, where each copy chooses its own `end`. The second axis
// has length CLIP, and the coordinate there is chosen so that row `end` falls just out of bounds. The fourth axis adds `end`
// rows back to the address, and the fifth has a stride that wraps round the address space to take CLIP rows off.
// The third axis picks a `plane`: a half of a pair, or a group's matrix.
constexpr u32 CLIP = 1 << 30;
DEVICE Coordinates clipped(u32 col, u32 plane, u32 row, u32 end) { return {col, CLIP - (end - row), plane, end, CLIP}; }

// L2 eviction policies, as CUTLASS encodes them. `createpolicy`'s evict_normal gives other bits, and is slower.
enum CacheHint : u64 { EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000 };

// Copies one box by TMA. The default hint suits an epilogue's inputs, which are read once.
DEVICE void load_box(u32 to, const TensorMap& map, Coordinates at, Barrier& barrier, CacheHint hint = EVICT_FIRST) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3,%4,%5,%6,%7}], [%2], %8;"
               ::"r"(to), "l"(&map), "r"(smem_address(&barrier)), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e), "l"(u64(hint)) : "memory");
}
DEVICE void store_box(u32 from, const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5,%6}], [%0];"
               ::"r"(from), "l"(&map), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until the committed stores have left shared memory.
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <bool TRANSPOSED> DEVICE void stmatrix(u32 to, const u32 (&words)[4]) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

template <u32 REGISTERS> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <u32 REGISTERS> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
