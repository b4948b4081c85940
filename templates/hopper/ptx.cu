// ---- Hopper: barriers in shared memory, and the copy engine ----

struct alignas(64) TensorMap { u64 opaque[16]; };

// This tells ptxas that one lane acts, so operands stay in uniform registers.
DEVICE bool elect() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

using Barrier = u64;
DEVICE void init(Barrier& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals) : "memory");
}
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}
DEVICE void arrive_expecting(Barrier& barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(&barrier)), "r"(bytes) : "memory");
}
DEVICE void arrive_once_copied(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address(&barrier)) : "memory");
}
// Waits until the barrier has been through its round number `round`.
DEVICE void wait(Barrier& barrier, u32 round) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(address(&barrier)), "r"(round & 1) : "memory");
}

// A place in a tensor map, innermost first. Every map has five dimensions, but for that of a row GEMM's `x`.
struct Coordinates { u32 a, b, c, d, e; };

// A *clipped* map reads zeros and drops writes from row `end` on, for any `end`. Its second axis stops at CLIP, the
// fourth adds back what that took away, and the stride of the fifth wraps round the address space to cancel CLIP.
// The third axis picks a `plane`: a half of a pair, or a group's matrix.
constexpr u32 CLIP = 1 << 30;
DEVICE Coordinates clipped(u32 col, u32 plane, u32 row, u32 end) { return {col, CLIP - (end - row), plane, end, CLIP}; }

// How long L2 keeps what a copy reads. The usual way has no `createpolicy`: `evict_normal` is another, and slower.
enum Keep : u64 { AS_USUAL = 0x1000000000000000, BRIEFLY = 0x12f0000000000000 };

// An epilogue's inputs, which name no `keep`, are read once.
DEVICE void copy_to_shared(u32 to, const TensorMap& map, Coordinates at, Barrier& barrier, Keep keep = BRIEFLY) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%3,%4,%5,%6,%7}], [%2], %8;"
               ::"r"(to), "l"(&map), "r"(address(&barrier)), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e), "l"(u64(keep)) : "memory");
}
DEVICE void copy_to_global(u32 from, const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5,%6}], [%0];"
               ::"r"(from), "l"(&map), "r"(at.a), "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until the committed stores have left shared memory.
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void store_transposed(u32 to, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}
