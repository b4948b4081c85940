// ---- What the GEMMs of both back ends share ----

constexpr u32 PANELS = {{panels}};    // of 128 product columns in a block's tile, each for one warpgroup
constexpr u32 STEP = {{step}};        // tile heights are its multiples
constexpr u32 DEPTH = {{depth}};      // of one stage, along the products
constexpr u32 PANEL_BYTES = {{panel_bytes}}, BLOCK_COLS = PANELS * TILE_COLS;
constexpr bool PANELS_TRANSPOSED = {{panels_transposed}};  // their columns are contiguous, not their depth
constexpr bool ROWS_TRANSPOSED = {{rows_transposed}};
constexpr bool WIDENS_PANELS = {{widens_panels}}, WIDENS_ROWS = {{widens_rows}};  // threads fill them in, from narrower codes
constexpr u32 TABLE_BYTES = {{table_bytes}};  // of float32 scales, at a stage's end
constexpr bool TRACED = {{traced}};

using Accumulators = float[2][MAX_ROWS / 2];

// Registers cannot be indexed, so a rolled loop picks its fragment with a jump.
template <u32 INDEX>
DEVICE void copy_fragment(Fragment& to, const Accumulators& acc) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if constexpr (UNROLLED) to[i / 8][i % 8] = acc[i / 8][8 * INDEX + i % 8];
    else asm volatile("mov.f32 %0, %1;" : "=f"(to[i / 8][i % 8]) : "f"(acc[i / 8][8 * INDEX + i % 8]));
  }
}

// WOVEN weights leave the two halves of a column in neighbouring lanes. Each lane trades for both halves of its own.
DEVICE void unweave(Fragment& fragment) {
  u32 lane = lane_id(), even = (lane & 12) * 2 + lane % 4;
  bool odd = lane & 4, upper = lane & 16;
  Fragment halves;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* from = fragment[i / 2 % 2] + (i & 5);
    float a = __shfl_sync(ALL_LANES, odd ? from[2] : from[0], even + 4 * upper);
    float b = __shfl_sync(ALL_LANES, odd ? from[0] : from[2], even + 4 * !upper);
    halves[0][i] = upper ? b : a, halves[1][i] = upper ? a : b;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) fragment[i / 8][i % 8] = halves[i / 8][i % 8];
}

DEVICE void pick_fragment(Fragment& to, const Accumulators& acc, u32 index) {
  switch (index) {
{{#each fragments}}
    case {{this}}: copy_fragment<{{this}}>(to, acc); break;
{{/each}}
    default: copy_fragment<0>(to, acc);
  }
  if constexpr (WOVEN) unweave(to);
}
