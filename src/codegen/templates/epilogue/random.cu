// ---- Random numbers: a key for each row, into which each element mixes its column ----

struct Random {
{{fields.Random}}
};

// Threefry-2x32-20, which has no multiply to stall the tensor cores.
DEVICE uint2 row_key(const Random& random, u32 place, u32 row) {
  constexpr u32 ROTATIONS[2][4] = { {13, 15, 26, 6}, {17, 29, 16, 24} };
  const u32 low = __ldg(random.seed), high = __ldg(random.seed + 1), keys[3] = {low, high, low ^ high ^ 0x1bd11bda};
  u32 a = (random.rows ? __ldg(ptr_add(random.rows, row)) : row) + low, b = place + high;
#pragma unroll
  for (u32 injection = 1; injection <= 5; ++injection) {
#pragma unroll
    for (u32 round = 0; round < 4; ++round) a += b, b = __funnelshift_l(b, b, ROTATIONS[(injection - 1) % 2][round]) ^ a;
    a += keys[injection % 3], b += keys[(injection + 1) % 3] + injection;
  }
  return {a, b};
}

DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// A multiple of 2^-23 in [0, 1).
DEVICE float draw(uint2 key, u32 col) { return __uint_as_float(mix(mix(col ^ key.x) + key.y) >> 9 | 0x3f800000) - 1.0f; }
