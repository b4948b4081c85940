// ---- The factors of a low-rank product, which is added to the GEMM's before the epilogue reads it ----
//
// Every mainloop's sums lie as mma.sync's accumulators do. The factors are small, and go from global memory straight into
// registers. The order of K is free if both factors share it, so a lane takes four neighbouring ranks.

struct LowRank {
{{fields.LowRank}}

  // Of the four quads from `first` on, each lane takes one.
  DEVICE uint2 load(const uint2* own, bool exists, u32 first) const {
    return exists && first + lane_id() % 4 < quads ? __ldg(own + first) : uint2{};
  }
};

// Adds the product of 16 ranks to 16 x 8 sums.
DEVICE void mma_ranks(float* d, const uint2 (&a)[2], uint2 b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{low_rank.dtype}}.{{low_rank.dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0].x), "r"(a[1].x), "r"(a[0].y), "r"(a[1].y), "r"(b.x), "r"(b.y));
}
