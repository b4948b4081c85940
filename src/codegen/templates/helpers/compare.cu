// Finds the first place where two buffers differ, 16 bits at a time. `first` starts as the largest number.

using u16 = unsigned short;
using u64 = unsigned long long;

struct Comparison { const u16 *a, *b; u64 count; u64* first; };

extern "C" __global__ void grouptile_compare(const Comparison c) {
  const u64 threads = u64(gridDim.x) * blockDim.x;
  for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < c.count; at += threads) {
    if (c.a[at] != c.b[at]) {
      atomicMin(c.first, at);
      return;
    }
  }
}
