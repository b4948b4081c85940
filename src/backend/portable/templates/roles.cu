// ---- The kernel ----
//
// Every warp loads, multiplies and runs the epilogue. While a tile's first stages load, warp 0 also finds the next tile,
// and one warp of each warpgroup computes the hoisted values. Of a `Mainloop`, the kernel uses:
//
//   Accumulators               what a thread keeps of the product
//   mma(acc, meanwhile)        loads and multiplies the tile, and calls `meanwhile` while its first stages are on their way
//   fragments(acc)             the function that gives the epilogue each fragment of the product

// One warp finds the tile with this index. A tile without rows means that no work is left.
DEVICE void publish_work(const Arguments& arguments, const Problem& p, u32 index, WorkTileInfo& to) {
  TileScheduler& scheduler = SHARED.schedulers[lane_id()];
  const WorkTileInfo work = index < scheduler.total ? scheduler.get_work(p, index) : WorkTileInfo{};
  __syncwarp();  // every lane has read the last index
  if (lane_id() != 0) return;
  to = work, SHARED.index = index;
  if (TRACED && work.tile.rows) arguments.trace[index] = work.tile;
}

extern "C" __global__ __launch_bounds__({{threads}}, 2 / WG_TILES)
void {{entry}}(const __grid_constant__ Arguments arguments, const __grid_constant__ Problem p,
    const __grid_constant__ Operands operands) {
  const u32 warp = uniform(threadIdx.x / 32);
{{#if (eq small_batch true)}}
  if (warp == 1) prefetch_weights(operands.prefetch, p);
  griddep_wait();
  griddep_launch();
{{else}}
  griddep_wait();
{{/if}}
  TileTimer::start(arguments);
  if (warp == 0) SHARED.schedulers[lane_id()] = TileScheduler(p, gridDim.x), publish_work(arguments, p, blockIdx.x, SHARED.work[0]);
  if (!WGRAD) Epilogue::clear_tail(arguments, p, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
  for (u32 current = 0;; current ^= 1) {
    __syncthreads();
    const WorkTileInfo& work = SHARED.work[current];  // read where it is needed, so that it takes no registers in between
    if (!uniform(work.tile.rows)) return;
    const TileTimer timer(arguments, own_wg_tile(work.tile), k_of(p, work));
    timer.mark(arguments, BEGAN);
    const Mainloop mainloop{operands, p, work, smem_address(SHARED.pipeline), warp % 4};
    Mainloop::Accumulators acc;
    mainloop.mma(acc, [&] {
      if (warp == 0)
        publish_work(arguments, p, claim_next_index(p, SHARED.index, SHARED.schedulers[0].total, gridDim.x), SHARED.work[current ^ 1]);
      if (HOISTS && warp % 4 == 1) hoist(arguments, p, own_wg_tile(work.tile), SHARED.hoisted[own_wg_index()]);
    });
    __syncthreads();
    timer.mark(arguments, MULTIPLIED);
    const Tile tile = own_wg_tile(work.tile);
    EpiloguePipeline pipeline{arguments, p, tile, SHARED.hoisted[own_wg_index()], SHARED.epilogue_stages[own_wg_index()]};
    run_epilogue(arguments, p, tile, pipeline, warp % 4, mainloop.fragments(acc));
    timer.mark(arguments, FINISHED);
  }
}
