{{> shared_memory}}

// Four warps compute the epilogue, and a fifth does its I/O.
extern "C" __global__ __launch_bounds__({{threads}})
void {{entry}}(const __grid_constant__ Arguments arguments, const __grid_constant__ Problem p) {
  const u32 warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) SHARED.epilogue_barriers.init(), fence_barrier_init();
  const Tile tile = find_tile(p);
  __syncthreads();
  EpiloguePipeline pipeline{SHARED.epilogue_barriers, SHARED.epilogue_stages};
  if (warp == 4) {
    if (tile.rows) pipeline.load_and_store(arguments, p, tile);
    if (blockIdx.x == 0) report_bad_offsets(p);
  } else {
    Epilogue::clear_tail(arguments, p, u64(blockIdx.x) * 128 + threadIdx.x, u64(gridDim.x) * 128);
    if (tile.rows) run_epilogue(arguments, p, tile, pipeline, warp % 4, [](Fragment&, u32) {});
  }
}
