// ---- A small batch: weights start to stream before the kernel ahead has finished ----
//
// Such a GEMM takes as long as reading its weights, so memory must not idle between kernels. Which weights it reads follows
// from the ids alone, and those were complete before the kernel ahead began. So a block that starts early fetches its
// share of the first token's experts into L2 while it waits.

struct Prefetch {
{{fields.Prefetch}}
};

// One warp of each block calls this, before `griddep_wait`.
DEVICE void prefetch_weights(const Prefetch& prefetch, const Problem& p) {
#if __CUDA_ARCH__ >= 900
  const u32 piece = blockIdx.x * 32 + lane_id(), choice = piece / prefetch.pieces;
  if (choice >= prefetch.choices) return;
  const u8* id = prefetch.ids + choice * prefetch.id_stride;
  const u32 group = __ldcg(id) | (prefetch.id_bytes > 1 ? __ldcg(id + 1) << 8 : 0);  // a wrong one would only waste time
  const char* from = prefetch.weights + group * prefetch.matrix_stride + piece % prefetch.pieces * prefetch.piece_bytes;
  if (group < p.groups) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(prefetch.piece_bytes) : "memory");
#endif
}
