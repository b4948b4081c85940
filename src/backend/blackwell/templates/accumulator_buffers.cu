// ---- A consumer's accumulator buffers ----

constexpr u32 CONSUMER_BARRIER = 5, BOTH_CONSUMERS_BARRIER = 7;  // named barriers; each consumer has one of the first

// A barrier that also orders the tcgen05 instructions before it and after it.
DEVICE void tcgen05_sync(u32 barrier, u32 threads) {
  tcgen05_fence_before_thread_sync();
  named_barrier_sync(barrier, threads);
  tcgen05_fence_after_thread_sync();
}

// One warp's view. The products that the consumer computes are numbered from the kernel's start, and take its buffers in
// turn. A buffer may be overwritten once all four warps have passed a `sync` after their last `load` from it.
struct AccumulatorBuffers {
  u32 consumer, warp;
  u32 issued = 0, awaited = 0;  // products

  DEVICE u32 address(u32 product) const {
    return uniform(SHARED.consumers.tmem_address) + (consumer * ACCUMULATOR_BUFFERS + product % ACCUMULATOR_BUFFERS) * BUFFER_COLUMNS;
  }
  DEVICE Barrier& multiplied(u32 product) const { return SHARED.consumers.multiplied[consumer][product % ACCUMULATOR_BUFFERS]; }
  DEVICE void sync() const { tcgen05_sync(CONSUMER_BARRIER + consumer, 128); }

  // Waits for the next product, and gives its buffer.
  DEVICE u32 wait() {
    mbarrier_wait(multiplied(awaited), awaited / ACCUMULATOR_BUFFERS);
    tcgen05_fence_after_thread_sync();
    return address(awaited++);
  }

  // The warp's two slices of fragment number `index`.
  DEVICE void load(Fragment& slices, u32 buffer, u32 index) const {
#pragma unroll
    for (u32 which = 0; which < 2; ++which) tcgen05_ld_16x256b_x2(buffer + tmem_offset(loaded_slice(warp, which), index), slices[which]);
    tcgen05_wait_ld(slices[0], slices[1]);
  }

  // Gives away the two slices that the warp has loaded, and takes those of its fragment. It includes a `sync`.
  DEVICE void exchange(float* first, float* second) const {
    auto& slices = SHARED.consumers.slices[consumer];
    sync();  // every warp has taken the slices before these
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const float* four = (i / 2 ? second : first) + i % 2 * 4;
      st_shared_v4(smem_address(&slices[loaded_slice(warp, i / 2)][i % 2][lane_id()]), {four[0], four[1], four[2], four[3]});
    }
    sync();
#pragma unroll
    for (u32 i = 0; i < 4; ++i)
      ld_shared_v4(smem_address(&slices[fragment_slice(warp, i / 2)][i % 2][lane_id()]), (i / 2 ? second : first) + i % 2 * 4);
  }
};
