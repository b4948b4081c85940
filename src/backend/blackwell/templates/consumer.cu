// The whole block calls this. It has the multiprocessor's shared memory, so no other block there needs tensor memory.
DEVICE void prepare_consumers(u32 warp) {
  if (warp == 0) tcgen05_alloc(smem_address(&SHARED.consumers.tmem_address), TMEM_COLUMNS), tcgen05_relinquish_alloc_permit();
  if (warp == 1 && lane_id() < 4) mbarrier_init(SHARED.consumers.multiplied[lane_id() / 2][lane_id() % 2], 1), fence_barrier_init();
  tcgen05_fence_before_thread_sync();
  __syncthreads();
  tcgen05_fence_after_thread_sync();
}

DEVICE void consume(const Arguments& arguments, const Operands& operands, const Problem& p, u32 rank, u32 consumer, u32 warp) {
  EpiloguePipeline pipeline{SHARED.epilogue_barriers[consumer], SHARED.epilogue_stages[consumer]};
  AccumulatorBuffers buffers{consumer, warp};
  if (consumer == 1) order_arrive(0);
  if (!WGRAD && consumer == 1) Epilogue::clear_tail(arguments, p, blockIdx.x * 128 + threadIdx.x % 128, gridDim.x * 128);
  for (u32 number = consumer % WORK_STRIDE;; number += WORK_STRIDE) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) break;
    const Tile tile = work.wg_tile(rank, consumer % WG_TILES);
    const TileTimer timer(arguments, tile, work.k(p));
    Mainloop mainloop(operands, p, work, tile, buffers);
    order_wait(consumer);
    timer.mark(arguments, BEGAN);
    mainloop.mma();
    timer.mark(arguments, MULTIPLIED);
    run_epilogue(arguments, p, trimmed(p, tile), pipeline, warp, [&](Fragment& to, u32 index) { mainloop.fragment(to, index); });
    timer.mark(arguments, FINISHED);
  }
  tcgen05_sync(BOTH_CONSUMERS_BARRIER, 256);
  if (consumer == 0 && warp == 0) tcgen05_dealloc(SHARED.consumers.tmem_address, TMEM_COLUMNS);
}
