// ---- What the GEMMs of all back ends share ----
//
// A and B are swapped: the MMA computes the transposed product, so the output's columns lie on its M axis and the rows on
// its N axis. M is fixed by the instruction but N is free, so a tile is only as tall as its group needs.
//
//   A                the weights, or a weight gradient's `x`
//   B                the rows of `x`, or a weight gradient's `dy`
//   warpgroup tile   128 columns of the product, as two halves of 64, by the tile's rows
//   k-tile, stage    BLOCK_K of both operands, and the buffer in shared memory that holds it
//   k-step           the part of a k-tile that one MMA instruction takes
//   line             a run of an operand along its contiguous axis

constexpr u32 WG_TILES = {{wg_tiles}};  // in a block's tile
constexpr u32 HEIGHT_STEP = {{height_step}};  // tile heights are its multiples
constexpr u32 BLOCK_K = {{block_k}};
constexpr u32 BLOCK_COLS = WG_TILES * WG_TILE_COLS;
constexpr u32 A_BYTES = {{a_bytes}};  // of one warpgroup tile in one stage
constexpr u32 SCALE_BYTES = {{scale_bytes}};  // of the table of float32 scales at a stage's end
constexpr bool A_MN_MAJOR = {{a_mn_major}}, B_MN_MAJOR = {{b_mn_major}};  // otherwise K is the contiguous axis
constexpr bool DEQUANTIZES_A = {{dequantizes_a}}, DEQUANTIZES_B = {{dequantizes_b}};  // threads write it into the stages as bf16
constexpr bool EXTENDS_K = {{extends_k}};  // the factors of a low-rank product follow the operands, as further k-tiles
constexpr bool SMALL_BATCH = {{small_batch}};
constexpr bool TRACED = {{traced}};

// Which of the block's warpgroup tiles is this thread's.
DEVICE u32 own_wg_index() { return threadIdx.x / 128 % WG_TILES; }

{{#if (eq quantized true)}}
{{> operands}}

{{/if}}
{{#if (eq small_batch true)}}
{{> prefetch}}

{{/if}}
{{> tile_scheduler}}

{{> timeline}}
