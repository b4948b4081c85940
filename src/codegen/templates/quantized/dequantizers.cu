{{> expand}}

// ---- Dequantising: threads turn packed values into the bf16 lines of a stage ----

// 16 bytes of packed values, and their 8-bit scales.
template <class F>
struct PackedChunk {
  static constexpr u32 ELEMENTS = 16 * F::PER_BYTE, SCALES = F::SCALE == Scale::F32 ? 0 : ceil_div(ELEMENTS, F::BLOCK ? F::BLOCK : 1);
  u32 words[4], scales[2];

  // `to` is the swizzled address of the first 8 elements. If they run ALONG_K, one NaN among them makes them all NaN, which
  // costs less than finding it and gives the same product.
  template <bool SMALL, bool ALONG_K> DEVICE void store(u32 to) const {
    constexpr bool HAS_NANS = F::ELEMENT == Element::E4m3;
    const bool has_nan = HAS_NANS && ALONG_K && (nans_of(words[0]) | nans_of(words[1]) | nans_of(words[2]) | nans_of(words[3])) & 0x80808080;
#pragma unroll
    for (u32 octet = 0; octet < ELEMENTS / 8; ++octet) {
      const u32 factor = has_nan ? TWO_NANS : factor_of<F>(scales[octet * 8 * SCALES / ELEMENTS]);
      float pairs[4];
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 word = words[F::PER_BYTE == 2 ? octet : 2 * octet + i / 2], first = i % 2 * 2;
        const u32 expanded = F::PER_BYTE == 2 ? expand_e2m1(word, i) : expand_e4m3(word, first, first + 1);
        const u32 nans = HAS_NANS && !ALONG_K ? expand_nans(word, first, first + 1) : 0;
        pairs[i] = __uint_as_float(scaled<F, SMALL>(expanded, SMALL ? unbiased<F>(factor) : factor) | nans);
      }
      st_shared_v4(to ^ 16 * octet, pairs);
    }
  }
};

DEVICE u32 ld_shared_u8_if(bool exists, u32 from) {
  u32 byte = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.shared.u8 %0, [%1]; }" : "+r"(byte) : "r"(from), "r"(u32(exists)) : "memory");
  return byte;
}

// Copies 16 bytes if they exist, and otherwise writes zeros.
DEVICE void cp_async_or_zeros(u32 to, const uint4* from, bool exists) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"(u32(exists)) : "memory");
}
DEVICE void cp_async_8_if(bool wanted, u32 to, const u64* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global.L2::128B [%0], [%1], 8; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}

constexpr u32 QUEUED_K_TILES = {{queued_k_tiles}};

// One thread's share of A or of B: the same chunk of every STRIDE-th line of a stage. If A is MN_MAJOR, its lines and its
// scale blocks run along the columns.
//
// Packed values are prefetched into a *queue* in shared memory, where each thread has its own entries. Registers would not
// do, as a wait for one load into a register also waits for the later ones. A scale is copied with the aligned 8 bytes
// that hold it, and with SCALES_ALONG_K those serve the next k-tiles too.
template <class F, bool IS_A, u32 THREADS>
struct Dequantizer {
  static constexpr bool MN_MAJOR = IS_A && A_MN_MAJOR, SCALES_ALONG_K = !MN_MAJOR && !WGRAD;
  static constexpr u32 ELEMENTS = PackedChunk<F>::ELEMENTS, SCALES = PackedChunk<F>::SCALES, BLOCK = SCALES ? F::BLOCK : BLOCK_K;
  static constexpr u32 ACROSS = BLOCK_K / ELEMENTS, STRIDE = THREADS / ACROSS, COUNT = ceil_div(IS_A ? 128 : MAX_ROWS, STRIDE);
  static constexpr u32 K_TILE_BYTES = COUNT * THREADS * 16, SCALE_QUEUE_BYTES = 8 * QUEUED_K_TILES;
  static constexpr u32 BYTES = QUEUED_K_TILES * K_TILE_BYTES + COUNT * SCALES * THREADS * SCALE_QUEUE_BYTES;
  struct Loaded { PackedChunk<F> chunks[COUNT]; };

  const PackedValues& packed;
  const Scales& scales;
  const Problem& p;
  u32 queue;
  // For the thread's first chunk: its index, its scale's offset from an aligned address, and its distance to the edges.
  u32 chunk, byte;
  i32 lines_left, elements_left;

  static DEVICE u32 thread() { return threadIdx.x % THREADS; }
  DEVICE u32 block_stride() const { return WGRAD ? scales.block : 1; }

  DEVICE Dequantizer(const Quantized& operand, const Problem& p, const Tile& tile, u32 matrix, u32 length, u32 queue)
      : packed(operand.packed), scales(operand.scales), p(p), queue(queue) {
    const u32 within = thread() / ACROSS, element = MN_MAJOR * (tile.col << INTERLEAVED_N_MAJOR) + thread() % ACROSS * ELEMENTS;
    const u32 line = MN_MAJOR ? within : IS_A ? line_of(p, tile.col + within, 0) : tile.row + within;
    chunk = matrix * packed.matrix + line * packed.line + element / ELEMENTS;
    byte = u64(scales.data) % 8 + matrix * scales.matrix + line * scales.line + element / BLOCK * block_stride();
    lines_left = (MN_MAJOR ? length : IS_A ? p.cols - tile.col : tile.rows) - within;
    elements_left = (MN_MAJOR ? p.cols << INTERLEAVED_N_MAJOR : length) - element;
  }

  // How far chunk `i` of a k-tile lies from the first: in the tile, and in the operand, where a pair's halves lie apart.
  struct Offset { u32 down, along, lines, elements; };
  DEVICE Offset offset_of(u32 k_tile, u32 i) const {
    const u32 at = i * STRIDE, k = k_tile * BLOCK_K;
    if constexpr (MN_MAJOR) {
      const u32 line = k + at % BLOCK_K, atom = at / BLOCK_K;
      return PRODUCT_HALVES == 2 && !INTERLEAVED_N_MAJOR ? Offset{line, 0, line, atom * p.cols} : Offset{line, atom * 64, line, atom * 64};
    } else if constexpr (IS_A) {
      return {at % WG_TILE_COLS, k, line_of(p, at % WG_TILE_COLS, at / WG_TILE_COLS), k};
    } else {
      return {at, k, at, k};
    }
  }
  DEVICE bool exists(Offset by, u32 scale = 0) const { return i32(by.down) < lines_left && i32(by.along + scale * BLOCK) < elements_left; }
  DEVICE u32 chunk_in_queue(u32 k_tile, u32 i) const { return queue + k_tile % QUEUED_K_TILES * K_TILE_BYTES + 16 * (i * THREADS + thread()); }

  // Each thread has a circular queue for each scale. Neighbours start theirs on different banks.
  struct Queued { u32 byte, queued; bool is_new; };
  DEVICE Queued scale_of(u32 k_tile, u32 i, u32 scale) const {
    const Offset by = offset_of(k_tile, i);
    const u32 own = byte + by.lines * scales.line + (by.elements / BLOCK + scale) * block_stride();
    const u32 scale_queue = queue + QUEUED_K_TILES * K_TILE_BYTES + SCALE_QUEUE_BYTES * ((i * SCALES + scale) * THREADS + thread());
    const u32 within_queue = (SCALES_ALONG_K ? own : 8 * k_tile + own % 8) + thread() * SCALE_QUEUE_BYTES / 128 * 8;
    return {own, scale_queue + within_queue % SCALE_QUEUE_BYTES, !SCALES_ALONG_K || k_tile == 0 || own % 8 < BLOCK_K / BLOCK};
  }

  DEVICE void prefetch(u32 k_tile) const {
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      const Offset by = offset_of(k_tile, i);
      const u32 along = WGRAD ? by.elements / 128 * packed.matrix + by.elements % 128 / ELEMENTS : by.elements / ELEMENTS;
      cp_async_or_zeros(chunk_in_queue(k_tile, i), packed.data + (chunk + by.lines * packed.line + along), exists(by));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const Queued at = scale_of(k_tile, i, scale);
        cp_async_8_if(at.is_new && exists(by, scale), at.queued & ~7, reinterpret_cast<const u64*>(u64(scales.data) & ~7ull) + at.byte / 8);
      }
    }
  }

  // What lies past an edge reads as zero.
  DEVICE Loaded read(u32 k_tile) const {
    Loaded loaded{};
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
      ld_shared_v4(chunk_in_queue(k_tile, i), reinterpret_cast<float*>(loaded.chunks[i].words));
#pragma unroll
      for (u32 scale = 0; scale != SCALES; ++scale) {
        const Queued at = scale_of(k_tile, i, scale);
        loaded.chunks[i].scales[scale] = ld_shared_u8_if(exists(offset_of(k_tile, i), scale), at.queued);
      }
    }
    return loaded;
  }

  // The stage has room for `lines` lines from `to` on.
  DEVICE void store(const Loaded& loaded, u32 to, u32 lines) const {
    bool are_small = true;
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) are_small &= is_small<F>(loaded.chunks[i].scales[0]);
    if (are_small) store<true>(loaded, to, lines);
    else store<false>(loaded, to, lines);
  }
  template <bool SMALL> static DEVICE void store(const Loaded& loaded, u32 to, u32 lines) {
    const u32 line = thread() / ACROSS, own = to + line * 128 + (thread() % ACROSS * ELEMENTS * 2 ^ line % 8 * 16);
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i)
      if (IS_A || i * STRIDE + line < lines) loaded.chunks[i].template store<SMALL, !MN_MAJOR>(own + i * STRIDE * 128);
  }
};

// An operand that is not quantised is left to the loader.
template <bool IS_A, u32 THREADS>
struct Dequantizer<Unquantized, IS_A, THREADS> {
  static constexpr u32 BYTES = 0;
  struct Loaded {};
  DEVICE Dequantizer(const Quantized&, const Problem&, const Tile&, u32, u32, u32) {}
  DEVICE void prefetch(u32) const {}
  DEVICE Loaded read(u32) const { return {}; }
  DEVICE void store(Loaded, u32, u32) const {}
};

// Both operands of a block's tile. Each of WG_TILES warpgroups takes A of its own `tile`, and a share of B.
struct Dequantizers {
  using OfA = Dequantizer<FormatA, true, 128>;
  using OfB = Dequantizer<FormatB, false, 128 * WG_TILES>;
  using Queue = char[OfB::BYTES + WG_TILES * OfA::BYTES];
  OfA a;
  OfB b;

  DEVICE Dequantizers(const Quantized (&operands)[2], const Problem& p, const Tile& tile, u32 start, u32 k_tiles, Queue& queue)
      : a(operands[0], p, tile, first_matrix(tile, start), WGRAD ? k_tiles * BLOCK_K : p.k,
          smem_address(queue) + OfB::BYTES + own_wg_index() * OfA::BYTES),
        b(operands[1], p, tile, first_matrix(tile, start), WGRAD ? k_tiles * BLOCK_K : p.k, smem_address(queue)) {}

  DEVICE void prefetch(u32 k_tile) const { a.prefetch(k_tile), b.prefetch(k_tile); }

  // `meanwhile` runs while A's values are being read from the queue.
  template <class Meanwhile> DEVICE void dequantize(u32 k_tile, u32 stage, u32 height, Meanwhile meanwhile) const {
    const OfA::Loaded loaded = a.read(k_tile);
    meanwhile();
    a.store(loaded, stage + own_wg_index() * A_BYTES, 128), b.store(b.read(k_tile), stage + WG_TILES * A_BYTES, height);
  }
};
