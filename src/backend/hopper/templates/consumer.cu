// The accumulators are registers, so there is nothing to allocate.
DEVICE void prepare_consumers(u32) {}

DEVICE void consume(const Arguments& arguments, const Operands& operands, const Problem& p, u32 rank, u32 consumer, u32 warp) {
  EpiloguePipeline pipeline{SHARED.epilogue_barriers[consumer], SHARED.epilogue_stages[consumer]};
  if (consumer == 1) order_arrive(0);
  if (!WGRAD && consumer == 1) Epilogue::clear_tail(arguments, p, blockIdx.x * 128 + threadIdx.x % 128, gridDim.x * 128);
  for (u32 number = consumer % WORK_STRIDE;; number += WORK_STRIDE) {
    const WorkTile work = fetch_work(number);
    if (!work.tile.rows) return;
    const Tile tile = work.share_of(rank, consumer);
    const TileTimer timer(arguments, tile, work.k(p));
    const Mainloop mainloop(operands, p, work, tile, consumer, warp);
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
    Mainloop::Accumulators acc = {};  // these versions of ptxas serialise every wgmma whose accumulators start undefined
#else
    Mainloop::Accumulators acc;
#endif
    order_wait(consumer);
    timer.mark(arguments, BEGAN);
    mainloop.mma(acc);
    timer.mark(arguments, MULTIPLIED);
    run_epilogue(arguments, p, trimmed(p, tile), pipeline, warp, mainloop.fragments(acc));
    timer.mark(arguments, FINISHED);
  }
}
