// ---- Tensor memory: where the product lies, and how it becomes fragments ----
//
// Tensor memory has 128 lanes by 512 columns of floats. The product is transposed, so a warpgroup tile's columns lie on the
// lanes, and its rows on the columns. Each consumer has half of the columns, as one or two *accumulator buffers*.
//
// A warp can read only its own quarter of the lanes, which is two neighbouring *slices* of 16. But in a fragment it holds
// one slice of each half of the tile, so that a pair meets in one thread. So the warps exchange slices through shared memory.

constexpr u32 TMEM_COLUMNS = 512, SLICE = 16;
constexpr u32 ACCUMULATOR_BUFFERS = {{accumulator_buffers}}, BUFFER_COLUMNS = {{buffer_columns}};  // of each consumer
static_assert(MAX_ROWS <= BUFFER_COLUMNS && 2 * ACCUMULATOR_BUFFERS * BUFFER_COLUMNS == TMEM_COLUMNS);

DEVICE constexpr u32 loaded_slice(u32 warp, u32 which) { return 2 * warp + which; }
DEVICE constexpr u32 fragment_slice(u32 warp, u32 half) { return 4 * half + warp; }

// From a buffer's start to one slice of one fragment. An address has the lane in its upper half, and the column in its lower.
DEVICE constexpr u32 tmem_offset(u32 slice, u32 fragment) { return slice * SLICE << 16 | fragment * FRAGMENT_ROWS; }

struct alignas(16) ConsumerStorage {
  float4 slices[2][8][2][32];  // for each consumer and slice, the 8 floats of each lane
  Barrier multiplied[2][2];    // for each consumer and accumulator buffer
  u32 tmem_address;
};
