// ---- Blackwell: every tcgen05 instruction, with its raw operands ----
//
// A whole warp calls each function, with the same arguments in all lanes. Where one thread issues the instruction, the
// function elects it, and that is always the same one.

// Writes the address of `columns` of tensor memory to the shared-memory word at `slot`.
DEVICE void tcgen05_alloc(u32 slot, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(slot), "r"(columns) : "memory");
}
DEVICE void tcgen05_relinquish_alloc_permit() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}
DEVICE void tcgen05_dealloc(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

// Starts D = A B, or D += A B. D is in tensor memory, and `a` and `b` are shared-memory descriptors.
DEVICE void tcgen05_mma_f16(u32 d, u64 a, u64 b, u32 instruction, bool accumulate) {
  if (elect_one())
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, p; }"
                 ::"r"(d), "l"(a), "l"(b), "r"(instruction), "r"(u32(accumulate)) : "memory");
}

// Arrives at an mbarrier once all of the thread's earlier MMAs have finished.
DEVICE void tcgen05_commit(u32 barrier) {
  if (elect_one())
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier) : "memory");
}
// The same, in each block of the cluster whose rank has its bit in `ranks`.
DEVICE void tcgen05_commit_multicast(u32 barrier, u16 ranks) {
  if (elect_one())
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
                 ::"r"(barrier), "h"(ranks) : "memory");
}

// Starts to load 16 lanes by 16 columns of tensor memory.
DEVICE void tcgen05_ld_16x256b_x2(u32 address, float (&to)[8]) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x2.b32 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]), "=f"(to[4]), "=f"(to[5]), "=f"(to[6]), "=f"(to[7])
               : "r"(address) : "memory");
}
// Waits for the thread's loads. It names their registers, so that the compiler moves no use of them ahead of it.
DEVICE void tcgen05_wait_ld(float (&a)[8], float (&b)[8]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;"
               : "+f"(a[0]), "+f"(a[1]), "+f"(a[2]), "+f"(a[3]), "+f"(a[4]), "+f"(a[5]), "+f"(a[6]), "+f"(a[7]),
                 "+f"(b[0]), "+f"(b[1]), "+f"(b[2]), "+f"(b[3]), "+f"(b[4]), "+f"(b[5]), "+f"(b[6]), "+f"(b[7]) :: "memory");
}

// A barrier orders two threads' tcgen05 instructions only between these.
DEVICE void tcgen05_fence_before_thread_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void tcgen05_fence_after_thread_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }
