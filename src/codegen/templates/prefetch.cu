// ---- A small batch: weights start to stream before the kernel ahead has finished ----
//
// Such a GEMM takes as long as reading its weights, so memory must not idle between kernels. Which weights it reads follows
// from the ids alone, and those were complete before the kernel ahead began. So a block that starts early fetches its
// share of the first token's experts into L2 while it waits. It does not use TMA, whose queue the real loads would then join.

struct Prefetch {
{{fields.Prefetch}}
};

// One warp of each block calls this, before `griddep_wait`.
DEVICE void prefetch_weights(const Prefetch& prefetch, const Problem& p) {
  if (blockIdx.x >= prefetch.choices * prefetch.pieces) return;
  const u8* id = prefetch.ids + blockIdx.x / prefetch.pieces * prefetch.id_stride;
  const u32 group = __ldcg(id) | (prefetch.id_bytes > 1 ? __ldcg(id + 1) << 8 : 0);  // a wrong one would only waste time
  if (group >= p.groups) return;
  const char* piece = prefetch.weights + group * prefetch.matrix_stride + blockIdx.x % prefetch.pieces * prefetch.piece_stride;
#pragma unroll 1
  for (u32 at = 128 * lane_id(); at < prefetch.piece_bytes; at += 128 * 32) asm volatile("prefetch.global.L2 [%0];" ::"l"(piece + at) : "memory");
}
