// Finds the first place where two buffers differ, 16 bits at a time. `first` starts as the largest number.

{{> base}}

struct Comparison {
{{fields.Comparison}}
};

extern "C" __global__ void grouptile_compare(const Comparison c) {
  const u64 threads = u64(gridDim.x) * blockDim.x;
  for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < c.count; at += threads) {
    if (c.a[at] != c.b[at]) {
      atomicMin(c.first, at);
      return;
    }
  }
}
