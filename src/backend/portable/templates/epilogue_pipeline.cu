// ---- The epilogue pipeline: a warpgroup copies its own inputs and outputs, for one tile ----
//
// A thread stores and then refills the same 16 bytes of each box, so one barrier a stage is enough. After it, this stage's
// outputs have been written and the next stage's inputs have arrived.

constexpr u32 EPI_INPUT_BYTES = {{epi_input_bytes}};  // of one epilogue tile

struct EpiloguePipeline {
  const Arguments& arguments;
  const Problem& p;
  const Tile& tile;
  const Hoisted& hoisted_values;
  EpilogueStages& stages;
  u32 released = 0;

  DEVICE const Hoisted& hoisted() const { return hoisted_values; }
  DEVICE u32 stage() const { return released % EPI_STAGES; }
  DEVICE void load(u32 index) {
    if (!EPI_INPUT_BYTES) return;
    Barrier none;
    if (index < epi_stages_of(tile))
      for_epi_tiles(p, tile, index, [&](u32 epi_tile, EpiTileCoord coord) {
        Epilogue::load_inputs(arguments, epi_tile_address(stages, index % EPI_STAGES, epi_tile), coord, none);
      });
    cp_async_commit();
  }
  template <int PENDING> DEVICE void sync() {
    if (EPI_INPUT_BYTES) cp_async_wait<PENDING>();
    __syncthreads();
  }
  DEVICE void begin_tile() {
#pragma unroll 1
    for (u32 index = 0; index < EPI_STAGES; ++index) load(index);
    sync<EPI_STAGES - 1>();
  }
  DEVICE void acquire_stage() {}
  DEVICE void release_stage() {
    sync<EPI_STAGES - 2>();
    for_epi_tiles(p, tile, released, [&](u32 epi_tile, EpiTileCoord coord) {
      Epilogue::store_outputs(arguments, epi_tile_address(stages, stage(), epi_tile), coord);
    });
    load(released++ + EPI_STAGES);
  }
};
