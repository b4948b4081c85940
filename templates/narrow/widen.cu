// ---- Widening: threads turn codes into the bf16 lines of a stage ----
//
// A code's bits, laid at the foot of a bf16's exponent, are its value times a power of two, subnormals included. One
// multiply undoes that and another applies a narrow scale. Both are exact, as the product has at most 6 bits.

DEVICE u32 permute(u32 a, u32 b, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}
DEVICE constexpr u32 power_of_two(i32 exponent) { return (127 + exponent) * 0x00800080; }
constexpr u32 TWO_NANS = 0x7fc07fc0;

// Bytes `first` and `second` of a word. NaN is left to the caller.
DEVICE u32 widen_e4m3(u32 word, u32 first, u32 second) {
  return multiply_pairs(permute(word, 0, 0x8080 + first * 0x11 + second * 0x1100) * 16 & 0x87f087f0, power_of_two(120));
}
DEVICE u32 widen_e2m1(u32 word, u32 byte) {
  const u32 apart = permute(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + byte * 0x101);
  return multiply_pairs(apart * 0x1040 & 0x81c081c0, power_of_two(126));
}
// The top bit of each byte that is e4m3's NaN, among other bits.
DEVICE u32 nans_of(u32 word) { return (word & 0x7f7f7f7f) + 0x01010101; }

// 16 bytes of codes, and their narrow scales.
template <class F>
struct Granule {
  static constexpr u32 ELEMENTS = 16 * F::PER_BYTE, SCALES = F::SCALE == Scale::F32 ? 0 : ceil_div(ELEMENTS, F::BLOCK ? F::BLOCK : 1);
  u32 words[4], scales[SCALES ? SCALES : 1];

  DEVICE void load(bool exists, const uint4* from) {
    words[0] = words[1] = words[2] = words[3] = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.L2::256B.v4.b32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3]) : "l"(from), "r"(u32(exists)));
  }
  DEVICE void load_scale(u32 which, bool exists, const u8* from) {
    scales[which] = 0;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.L2::128B.u8 %0, [%1]; }" : "+r"(scales[which]) : "l"(from), "r"(u32(exists)));
  }

  // A NaN among the codes makes NaN of the whole granule, which costs less than finding it.
  DEVICE u32 factor(u32 which) const {
    const u32 code = scales[which];
    u32 pair = power_of_two(0);
    if (F::SCALE == Scale::E8m0) pair = max(code * 0x00800080, 0x00400040) | (code == 0xff ? TWO_NANS : 0);
    if (F::SCALE == Scale::E4m3) pair = nans_of(code) & 0x80 ? TWO_NANS : widen_e4m3(code, 0, 0);
    const u32 nans = nans_of(words[0]) | nans_of(words[1]) | nans_of(words[2]) | nans_of(words[3]);
    return F::ELEMENT == Element::E4m3 && nans & 0x80808080 ? TWO_NANS : pair;
  }

  // `to` is the swizzled address of the first chunk of 8 elements.
  DEVICE void store(u32 to) const {
#pragma unroll
    for (u32 chunk = 0; chunk < ELEMENTS / 8; ++chunk) {
      u32 pairs[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 pair = F::PER_BYTE == 2 ? widen_e2m1(words[chunk], i) : widen_e4m3(words[(2 * chunk + i / 2) % 4], i % 2 * 2, i % 2 * 2 + 1);
        pairs[i] = multiply_pairs(pair, factor(chunk * 8 * SCALES / ELEMENTS));
      }
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to ^ 16 * chunk), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
  }
};

// One thread's share of a panel, or of a tile's rows: the same granule of every STRIDE-th line of the stage.
// A TRANSPOSED panel has lines along the product's depth, and its blocks run along the columns.
template <class F, bool IS_PANEL, u32 THREADS>
struct Widener {
  static constexpr bool TRANSPOSED = IS_PANEL && PANELS_TRANSPOSED;
  static constexpr u32 ELEMENTS = Granule<F>::ELEMENTS, ACROSS = DEPTH / ELEMENTS, STRIDE = THREADS / ACROSS;
  static constexpr u32 COUNT = ceil_div(IS_PANEL ? 128 : MAX_ROWS, STRIDE);
  struct Held { Granule<F> granules[COUNT]; };

  const Quantized& operand;
  const Problem& p;
  const Tile& tile;
  u32 matrix, length;

  static DEVICE u32 own_line() { return threadIdx.x % THREADS / ACROSS; }
  static DEVICE u32 own_element() { return threadIdx.x % ACROSS * ELEMENTS; }

  // What lies past an edge reads as zero.
  DEVICE void fetch(u32 step, Held& held) const {
    const Codes& codes = operand.codes;
    const u32 depth = step * DEPTH;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const u32 at = i * STRIDE, within = at % (TRANSPOSED ? DEPTH : IS_PANEL ? TILE_COLS : ~0u) + own_line();
      const u32 line = TRANSPOSED ? depth + within : IS_PANEL ? line_of(p, tile.col + within, at / TILE_COLS) : tile.row + within;
      const u32 element = (TRANSPOSED ? tile.col + at / DEPTH * 64 : depth) + own_element();
      const bool has_line = TRANSPOSED ? line < length : IS_PANEL ? tile.col + within < p.cols : within < tile.rows;
      const u32 end = has_line ? TRANSPOSED ? p.cols : length : 0;
      const u32 granule = WGRAD ? element / 128 * codes.matrix + element % 128 / ELEMENTS : element / ELEMENTS;
      held.granules[i].load(element < end, advanced(codes.data, matrix * codes.matrix + line * codes.line + granule));
#pragma unroll
      for (u32 scale = 0; scale != Granule<F>::SCALES; ++scale) {
        const Scales& scales = operand.scales;
        const u32 index = matrix * scales.matrix + line * scales.line + (element / max(F::BLOCK, 1) + scale) * scales.block;
        held.granules[i].load_scale(scale, element + scale * F::BLOCK < end, advanced(static_cast<const u8*>(scales.data), index));
      }
    }
  }

  // The stage has room for so many `lines` from `to` on.
  DEVICE void store(const Held& held, u32 to, u32 lines) const {
    const u32 own = to + own_line() * 128 + (own_element() * 2 ^ own_line() % 8 * 16);
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i)
      if (IS_PANEL || i * STRIDE + own_line() < lines) held.granules[i].store(own + i * STRIDE * 128);
  }
};

// An operand that is not quantised is left to the loader.
template <bool IS_PANEL, u32 THREADS>
struct Widener<Unquantized, IS_PANEL, THREADS> {
  struct Held {};
  DEVICE Widener(const Quantized&, const Problem&, const Tile&, u32, u32) {}
  DEVICE void fetch(u32, Held&) const {}
  DEVICE void store(const Held&, u32, u32) const {}
};
