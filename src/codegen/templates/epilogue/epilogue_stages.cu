// ---- Epilogue stages ----
//
// An *epilogue stage* is a buffer in shared memory for the auxiliary tensors of a few epilogue tiles. Inputs are loaded
// into it well ahead of their use, and outputs overwrite them. Each back end's `EpiloguePipeline` does the copying.

constexpr u32 EPI_STAGES = {{epi_stages}};
constexpr u32 EPI_TILES_PER_STAGE = {{epi_tiles_per_stage}};
constexpr u32 EPI_TILE_BYTES = {{epi_tile_bytes}};

using EpilogueStages = char[EPI_STAGES][EPI_TILES_PER_STAGE * EPI_TILE_BYTES];

DEVICE u32 epi_tile_address(EpilogueStages& stages, u32 stage, u32 epi_tile) { return smem_address(stages[stage]) + epi_tile * EPI_TILE_BYTES; }
