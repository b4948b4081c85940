// ---- The epilogue pipeline, between a consumer warpgroup and its epilogue I/O warp ----
//
// The I/O warp loads each stage's inputs and stores its outputs by TMA. So consumer warps never wait for global memory, nor
// for each other.

constexpr u32 EPI_INPUT_BYTES = {{epi_input_bytes}};  // of one epilogue tile
// A proxy fence must precede each TMA store, and it waits for all of its warp's earlier stores. If no mainloop runs
// meanwhile to hide that wait, the I/O warp runs the fence instead of the consumer.
constexpr bool IO_WARP_FENCES = {{io_warp_fences}};

struct EpilogueBarriers {
  Barrier ready[EPI_STAGES], done[EPI_STAGES];  // the consumer waits on `ready`, and the I/O warp on `done`
  Barrier hoisted_ready;
  Hoisted hoisted;

  DEVICE void init() {
    for (u32 stage = 0; stage < EPI_STAGES; ++stage) mbarrier_init(ready[stage], 1), mbarrier_init(done[stage], 4);
    mbarrier_init(hoisted_ready, 32);
  }
};

// A stage, and how often it has been used before.
struct PipelineState {
  u32 stage = 0, phase = 0;
  DEVICE void advance() {
    if (++stage == EPI_STAGES) stage = 0, ++phase;
  }
};

// One side's view of the pipeline. Both sides count stages and tiles from the kernel's start.
struct EpiloguePipeline {
  EpilogueBarriers& barriers;
  EpilogueStages& stages;
  PipelineState state;
  u32 tiles = 0;

  // The consumer's side.
  DEVICE const Hoisted& hoisted() const { return barriers.hoisted; }
  DEVICE u32 stage() const { return state.stage; }
  DEVICE void begin_tile() {
    if constexpr (HOISTS) mbarrier_wait(barriers.hoisted_ready, tiles++);
  }
  DEVICE void acquire_stage() { mbarrier_wait(barriers.ready[state.stage], state.phase); }
  DEVICE void release_stage() {
    if (!IO_WARP_FENCES) fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) mbarrier_arrive(barriers.done[state.stage]);
    state.advance();
  }

  // The I/O warp's side: all of its work for one tile.
  DEVICE void load_and_store(const Arguments& arguments, const Problem& p, const Tile& tile) {
    const u32 count = epi_stages_of(tile);
    auto load = [&](u32 index, u32 stage) {
      mbarrier_expect_tx(barriers.ready[stage], EPI_TILES_PER_STAGE * EPI_INPUT_BYTES);
      for_epi_tiles(p, tile, index, [&](u32 epi_tile, EpiTileCoord coord) {
        Epilogue::load_inputs(arguments, epi_tile_address(stages, stage, epi_tile), coord, barriers.ready[stage]);
      });
    };
    PipelineState ahead = state;
#pragma unroll 1
    for (u32 index = 0; index < min(count, EPI_STAGES); ++index, ahead.advance())
      if (elect_one()) load(index, ahead.stage);
    if constexpr (HOISTS) hoist(arguments, p, tile, barriers.hoisted), mbarrier_arrive(barriers.hoisted_ready);
#pragma unroll 1
    for (u32 index = 0; index < count; ++index, state.advance()) {
      mbarrier_wait(barriers.done[state.stage], state.phase);
      __syncwarp();  // no lane may still be waiting for this phase when the stage's next one begins
      if (elect_one()) {
        if (IO_WARP_FENCES) fence_proxy_async();
        for_epi_tiles(p, tile, index, [&](u32 epi_tile, EpiTileCoord coord) {
          Epilogue::store_outputs(arguments, epi_tile_address(stages, state.stage, epi_tile), coord);
        });
        tma_store_commit(), tma_store_wait();
        if (index + EPI_STAGES < count) load(index + EPI_STAGES, state.stage);
      }
    }
  }
};
