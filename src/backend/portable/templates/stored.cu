{{> shared_memory}}

extern "C" __global__ __launch_bounds__({{threads}})
void {{entry}}(const __grid_constant__ Arguments arguments, const __grid_constant__ Problem p) {
  const u32 warp = uniform(threadIdx.x / 32);
  const Tile tile = find_tile(p);
  Epilogue::clear_tail(arguments, p, u64(blockIdx.x) * 128 + threadIdx.x, u64(gridDim.x) * 128);
  if (blockIdx.x == 0 && warp == 1) report_bad_offsets(p);
  if (!tile.rows) return;
  if (HOISTS && warp == 0) hoist(arguments, p, tile, SHARED.hoisted);
  EpiloguePipeline pipeline{arguments, p, tile, SHARED.hoisted, SHARED.epilogue_stages};
  run_epilogue(arguments, p, tile, pipeline, warp % 4, [](Fragment&, u32) {});
}
