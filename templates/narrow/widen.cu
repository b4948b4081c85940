// ---- Widening: threads turn codes into the bf16 lines of a stage ----

// 16 bytes of codes, and their narrow scales.
template <class F>
struct Granule {
  static constexpr u32 ELEMENTS = 16 * F::PER_BYTE, SCALES = F::SCALE == Scale::F32 ? 0 : ceil_div(ELEMENTS, F::BLOCK ? F::BLOCK : 1);
  u32 words[4], scales[2];

  // `to` is the swizzled address of the first chunk of 8 elements. A NaN among the codes makes NaN of them all, which
  // costs less than finding it.
  template <bool SMALL> DEVICE void store(u32 to) const {
    const bool has_nan = F::ELEMENT == Element::E4m3 && (nans_of(words[0]) | nans_of(words[1]) | nans_of(words[2]) | nans_of(words[3])) & 0x80808080;
#pragma unroll
    for (u32 chunk = 0; chunk < ELEMENTS / 8; ++chunk) {
      const u32 factor = has_nan ? TWO_NANS : factor_of<F>(scales[chunk * 8 * SCALES / ELEMENTS]);
      float pairs[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 spread = F::PER_BYTE == 2 ? spread_e2m1(words[chunk], i) : spread_e4m3(words[(2 * chunk + i / 2) % 4], i % 2 * 2, i % 2 * 2 + 1);
        pairs[i] = __uint_as_float(scaled<F, SMALL>(spread, SMALL ? unbiased<F>(factor) : factor));
      }
      store_floats(to ^ 16 * chunk, pairs);
    }
  }
};

DEVICE u32 load_byte_if(bool exists, u32 from) {
  u32 byte = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared.u8 %0, [%1]; }" : "+r"(byte) : "r"(from), "r"(u32(exists)) : "memory");
  return byte;
}

// Copies 16 bytes if they exist, and otherwise writes zeros.
DEVICE void copy_granule(u32 to, const uint4* from, bool exists) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"(u32(exists)) : "memory");
}
DEVICE void copy_eight_if(bool wanted, u32 to, const u64* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], 8; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}

constexpr u32 AHEAD = {{ahead}};  // stages whose codes are queued

// One thread's share of a panel, or of a tile's rows: the same granule of every STRIDE-th line of the stage.
// A TRANSPOSED panel has lines along the product's depth, and its blocks run along the columns.
//
// The codes wait in a *queue* in shared memory, where each thread has its own places. Registers would not do: a wait
// for one load to a register is a wait for the later ones too. A scale comes with the aligned 8 bytes round it, which
// serve the next steps as well if its line RUNS along the depth.
template <class F, bool IS_PANEL, u32 THREADS>
struct Widener {
  static constexpr bool TRANSPOSED = IS_PANEL && PANELS_TRANSPOSED, RUNS = !TRANSPOSED && !WGRAD;
  static constexpr u32 ELEMENTS = Granule<F>::ELEMENTS, SCALES = Granule<F>::SCALES, BLOCK = SCALES ? F::BLOCK : DEPTH;
  static constexpr u32 ACROSS = DEPTH / ELEMENTS, STRIDE = THREADS / ACROSS, COUNT = ceil_div(IS_PANEL ? 128 : MAX_ROWS, STRIDE);
  static constexpr u32 SLOT_BYTES = COUNT * THREADS * 16, CIRCLE = 8 * AHEAD, BYTES = AHEAD * SLOT_BYTES + COUNT * SCALES * THREADS * CIRCLE;
  struct Held { Granule<F> granules[COUNT]; };

  const Codes& codes;
  const Scales& scales;
  const Problem& p;
  u32 queue;
  // Of the thread's first granule: its place, that of its scale from an aligned address, and how far the edges are.
  u32 granule, byte;
  i32 lines_left, elements_left;

  static DEVICE u32 thread() { return threadIdx.x % THREADS; }
  DEVICE u32 block_stride() const { return WGRAD ? scales.block : 1; }

  DEVICE Widener(const Quantized& operand, const Problem& p, const Tile& tile, u32 matrix, u32 length, u32 queue)
      : codes(operand.codes), scales(operand.scales), p(p), queue(queue) {
    const u32 within = thread() / ACROSS, element = TRANSPOSED * (tile.col << WOVEN) + thread() % ACROSS * ELEMENTS;
    const u32 line = TRANSPOSED ? within : IS_PANEL ? line_of(p, tile.col + within, 0) : tile.row + within;
    granule = matrix * codes.matrix + line * codes.line + element / ELEMENTS;
    byte = u64(scales.data) % 8 + matrix * scales.matrix + line * scales.line + element / BLOCK * block_stride();
    lines_left = (TRANSPOSED ? length : IS_PANEL ? p.cols - tile.col : tile.rows) - within, elements_left = (TRANSPOSED ? p.cols << WOVEN : length) - element;
  }

  // How far granule `i` of a step lies from the first: in the tile, and in the operand, where halves lie apart.
  struct Offset { u32 down, along, lines, elements; };
  DEVICE Offset offset_of(u32 step, u32 i) const {
    const u32 at = i * STRIDE, depth = step * DEPTH;
    if constexpr (TRANSPOSED) {
      const u32 line = depth + at % DEPTH, atom = at / DEPTH;
      return PRODUCT_HALVES == 2 && !WOVEN ? Offset{line, 0, line, atom * p.cols} : Offset{line, atom * 64, line, atom * 64};
    } else if constexpr (IS_PANEL) {
      return {at % TILE_COLS, depth, line_of(p, at % TILE_COLS, at / TILE_COLS), depth};
    } else {
      return {at, depth, at, depth};
    }
  }
  DEVICE bool exists(Offset by, u32 scale = 0) const { return i32(by.down) < lines_left && i32(by.along + scale * BLOCK) < elements_left; }
  DEVICE u32 codes_in_queue(u32 step, u32 i) const { return queue + step % AHEAD * SLOT_BYTES + 16 * (i * THREADS + thread()); }

  // The thread's copies of a scale go round a circle, which starts at another bank than its neighbours'.
  struct Queued { u32 byte, place; bool is_new; };
  DEVICE Queued scale_of(u32 step, u32 i, u32 scale) const {
    const Offset by = offset_of(step, i);
    const u32 own = byte + by.lines * scales.line + (by.elements / BLOCK + scale) * block_stride();
    const u32 circle = queue + AHEAD * SLOT_BYTES + CIRCLE * ((i * SCALES + scale) * THREADS + thread());
    const u32 round = (RUNS ? own : 8 * step + own % 8) + thread() * CIRCLE / 128 * 8;
    return {own, circle + round % CIRCLE, !RUNS || step == 0 || own % 8 < DEPTH / BLOCK};
  }

  DEVICE void fetch(u32 step) const {
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const Offset by = offset_of(step, i);
      const u32 along = WGRAD ? by.elements / 128 * codes.matrix + by.elements % 128 / ELEMENTS : by.elements / ELEMENTS;
      copy_granule(codes_in_queue(step, i), codes.data + (granule + by.lines * codes.line + along), exists(by));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const Queued at = scale_of(step, i, scale);
        copy_eight_if(at.is_new && exists(by, scale), at.place & ~7, reinterpret_cast<const u64*>(u64(scales.data) & ~7ull) + at.byte / 8);
      }
    }
  }

  // What lies past an edge reads as zero.
  DEVICE Held read(u32 step) const {
    Held held{};
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      load_floats(codes_in_queue(step, i), reinterpret_cast<float*>(held.granules[i].words));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const Queued at = scale_of(step, i, scale);
        held.granules[i].scales[scale] = load_byte_if(exists(offset_of(step, i), scale), at.place);
      }
    }
    return held;
  }

  // The stage has room for so many `lines` from `to` on.
  DEVICE void store(const Held& held, u32 to, u32 lines) const {
    bool are_small = true;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) are_small &= is_small<F>(held.granules[i].scales[0]);
    if (are_small) store<true>(held, to, lines);
    else store<false>(held, to, lines);
  }
  template <bool SMALL> static DEVICE void store(const Held& held, u32 to, u32 lines) {
    const u32 line = thread() / ACROSS, own = to + line * 128 + (thread() % ACROSS * ELEMENTS * 2 ^ line % 8 * 16);
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i)
      if (IS_PANEL || i * STRIDE + line < lines) held.granules[i].template store<SMALL>(own + i * STRIDE * 128);
  }
};

// An operand that is not quantised is left to the loader.
template <bool IS_PANEL, u32 THREADS>
struct Widener<Unquantized, IS_PANEL, THREADS> {
  static constexpr u32 BYTES = 0;
  struct Held {};
  DEVICE Widener(const Quantized&, const Problem&, const Tile&, u32, u32, u32) {}
  DEVICE void fetch(u32) const {}
  DEVICE Held read(u32) const { return {}; }
  DEVICE void store(Held, u32, u32) const {}
};

// Both operands of a block's tile. Each of PANELS warpgroups takes its own `part`, and a share of the rows.
struct Wideners {
  using OfPanel = Widener<PanelFormat, true, 128>;
  using OfRows = Widener<RowFormat, false, 128 * PANELS>;
  using Queue = char[OfRows::BYTES + PANELS * OfPanel::BYTES];
  OfPanel panel;
  OfRows rows;

  static DEVICE u32 own_panel() { return threadIdx.x / 128 % PANELS; }
  DEVICE Wideners(const Quantized (&operands)[2], const Problem& p, const Tile& part, u32 start, u32 steps, Queue& queue)
      : panel(operands[0], p, part, first_matrix(part, start), WGRAD ? steps * DEPTH : p.k, address(queue) + OfRows::BYTES + own_panel() * OfPanel::BYTES),
        rows(operands[1], p, part, first_matrix(part, start), WGRAD ? steps * DEPTH : p.k, address(queue)) {}

  DEVICE void fetch(u32 step) const { panel.fetch(step), rows.fetch(step); }

  // `meanwhile` runs while the panel's codes come from the queue.
  template <class Meanwhile> DEVICE void widen(u32 step, u32 stage, u32 height, Meanwhile meanwhile) const {
    const OfPanel::Held held = panel.read(step);
    meanwhile();
    panel.store(held, stage + own_panel() * PANEL_BYTES, 128), rows.store(rows.read(step), stage + PANELS * PANEL_BYTES, height);
  }
};
