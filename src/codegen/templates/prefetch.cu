// ---- A small batch: weights keep streaming between kernels ----
//
// Such a GEMM takes as long as reading its weights, so memory must not idle while one kernel ends and the next starts. Which
// weights are read follows from the ids alone, and those were complete before the kernel ahead began. So a block fetches a
// share of the first token's experts into L2: of its own weights while it waits, and of the next GEMM's when it is done.

struct WeightPieces {
{{fields.WeightPieces}}
};

struct Prefetch {
{{fields.Prefetch}}

  // One warp of each block calls this. It may do so before `griddep_wait`.
  DEVICE void start(const WeightPieces& of, const Problem& p) const {
#if __CUDA_ARCH__ >= 900
    const u32 piece = blockIdx.x * 32 + lane_id();
    if (piece >= of.choices * of.per_choice) return;
    const u8* id = ids + piece / of.per_choice * id_stride;
    const u32 group = __ldcg(id) | (id_bytes > 1 ? __ldcg(id + 1) << 8 : 0);  // a wrong one would only waste time
    const char* from = of.weights + group * of.matrix_stride + piece % of.per_choice * of.piece_stride;
    if (group < p.groups) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(of.piece_bytes) : "memory");
#endif
  }
};
