// ---- Accumulators in registers: a thread's share of both halves of a warpgroup tile ----

using Accumulators = float[2][MAX_ROWS / 2];

DEVICE void clear(Accumulators& acc) {
#pragma unroll
  for (u32 i = 0; i < MAX_ROWS; ++i) acc[i % 2][i / 2] = 0.0f;
}

// Registers cannot be indexed, so a rolled loop picks its fragment with a jump.
template <u32 INDEX>
DEVICE void copy_fragment(Fragment& to, const Accumulators& acc) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    if constexpr (UNROLLED) to[i / 8][i % 8] = acc[i / 8][8 * INDEX + i % 8];
    else asm volatile("mov.f32 %0, %1;" : "=f"(to[i / 8][i % 8]) : "f"(acc[i / 8][8 * INDEX + i % 8]));
  }
}

// Interleaved N-major weights leave a pair's halves in different lanes. Shuffles give each lane both halves of its columns.
DEVICE void deinterleave(Fragment& fragment) {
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
  if constexpr (INTERLEAVED_N_MAJOR) deinterleave(to);
}
