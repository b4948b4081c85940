// ---- Quantised outputs with the rows on M: FP8, with a scale for each 128 columns ----
//
// A *quad* of four lanes holds all of a row that the warpgroup tile has. Without pairs that is a whole block of the format.
// With pairs it is half of one, and the cluster's other thread block has the rest, so the two exchange their maxima.

// A warp sends at most two fragments' maxima before it reads the first answer, so four slots never overrun.
struct Exchange {
  static constexpr u32 SLOTS = 4;
  Barrier arrived[SLOTS];
  float amax[SLOTS][FRAGMENT_ROWS];
  alignas(16) u32 sent;
};

// Divides in two instructions where `Divisor` takes four. The quotient may differ in its last bit, but a search of all
// significands finds only three scales for which that can change an e4m3. `high` rounds down, so a zero keeps its sign.
struct FastDivisor {
  float high, low;  // the reciprocal is their sum

  // Those three lie just below multiples of a quarter. With a huge scale, `low` would underflow.
  static DEVICE bool suits(float scale) { return scale < 0x1p64f && __float_as_uint(scale) % 0x200000 < 0x1ffffd; }

  DEVICE FastDivisor(float scale) {
    const float estimate = rcp_approx(scale);
    high = __fmaf_rd(fmaf(-scale, estimate, 1.0f), estimate, estimate), low = fmaf(-scale, high, 1.0f) * high;
  }
  DEVICE u32 codes(float first, float second) const { return encode_pair<Element::E4m3>(fmaf(first, high, first * low), fmaf(second, high, second * low)); }
};

template <class F, u32 HALVES, u32 OFFSET>
struct QuantizedStore : QuantizedOutput<F, HALVES> {
  using Values = float[HALVES][8];
  static constexpr u32 CODE_BYTES = 8 * EPI_TILE_COLS;  // a warp's buffer begins with room for eight rows of codes
  static_assert(F::BLOCK == 128 && F::PER_BYTE == 1 && CODE_BYTES + SPANS_CLUSTER * sizeof(Exchange) == {{quant_warp_bytes}});

  float kept[HALVES][2][EPI_TILES][16];  // of each of the thread's two rows
  float amax[HALVES][2] = {};
  u32 own_warp = uniform(threadIdx.x / 32), number;  // of the block, and of this fragment's exchange

  static DEVICE char* buffer(u32 warp) {
    return all_shared + SHARED_BYTES + warp / 4 * QUANT_BUFFER_BYTES + OFFSET + warp % 4 * {{quant_warp_bytes}};
  }
  static DEVICE Exchange& exchange(u32 warp) { return *reinterpret_cast<Exchange*>(buffer(warp) + CODE_BYTES); }

  static DEVICE void init(u32 thread) {
    if (SPANS_CLUSTER && thread < 8 * Exchange::SLOTS) mbarrier_init(exchange(thread % 8).arrived[thread / 8], 1), exchange(thread % 8).sent = 0;
  }

  DEVICE void write(const ThreadCoord& coord, const Values& values) {
#pragma unroll
    for (int i = 0; i < 8 * HALVES; ++i) {
      const float value = values[i / 8][i % 8];
      kept[i / 8][i / 2 % 2][coord.epi_tile][4 * coord.patch + i / 4 % 2 * 2 + i % 2] = value;
      if (coord.has_octet(i / 4 % 2)) amax[i / 8][i / 2 % 2] = maximum(amax[i / 8][i / 2 % 2], fabsf(value));
    }
  }

  DEVICE void end_fragment(const ThreadCoord& coord) {
    if (!coord.ends_fragment()) return;
#pragma unroll
    for (u32 i = 0; i < 4 * HALVES; ++i) {
      float& own = amax[i / 2 % HALVES][i % 2];
      own = maximum(own, __shfl_xor_sync(ALL_LANES, own, 1 + i / (2 * HALVES)));
    }
    if constexpr (SPANS_CLUSTER) {
      number = uniform(exchange(own_warp).sent);
      const u32 slot = number % Exchange::SLOTS, row = lane_id() % 2 * 8 + lane_id() / 4, other = ~blockIdx.x & 1;
      if (lane_id() == 0) exchange(own_warp).sent = number + 1, mbarrier_expect_tx(exchange(own_warp).arrived[slot], 4 * FRAGMENT_ROWS);
      if (lane_id() % 4 < 2)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                     ::"r"(map_to_rank(other, exchange(own_warp).amax[slot] + row)), "f"(lane_id() % 2 ? amax[0][1] : amax[0][0]),
                       "r"(map_to_rank(other, exchange(own_warp).arrived + slot)) : "memory");
      __syncwarp();
    }
  }

  // Quantises and stores the fragment at `coord`.
  DEVICE void flush(const ThreadCoord& coord, const Destination& to) {
    const u32 slot = number % Exchange::SLOTS, col = coord.tile.col + 8 * (lane_id() % 4), own_row = coord.top + lane_id() / 4;
    if constexpr (SPANS_CLUSTER) mbarrier_wait(exchange(own_warp).arrived[slot], number / Exchange::SLOTS);
    float scales[HALVES][2];
    bool all_suit = true;
#pragma unroll
    for (u32 i = 0; i < 2 * HALVES; ++i) {
      const u32 half = i / 2, below = own_row + i % 2 * 8;
      const float own = amax[half][i % 2], other = SPANS_CLUSTER ? exchange(own_warp).amax[slot][below % FRAGMENT_ROWS] : own;
      const float scale = scales[half][i % 2] = scale_for(nan_if_infinite(SPANS_CLUSTER ? maximum(own, other) : own));
      const u32 index = (coord.tile.row + below) * to.scales.line + (half * coord.p.cols + col) / F::BLOCK * to.scales.block;
      store_scale<F>(to.scales, index, __float_as_uint(canonical(scale)), below < coord.tile.rows && col < coord.p.cols && col % F::BLOCK == 0);
      all_suit &= FastDivisor::suits(scale);
    }
    if (!__all_sync(ALL_LANES, all_suit)) divide_slowly(scales);
    char* codes = ptr_add(to.packed + mul_wide(coord.tile.row, to.pitch), own_row * u32(to.pitch) + col);
#pragma unroll
    for (u32 i = 0; i < 2 * HALVES; ++i) {
      const FastDivisor divisor(scales[i / 2][i % 2]);
      char* line = ptr_add(codes, i % 2 * 8 * u32(to.pitch) + i / 2 * coord.p.cols);
#pragma unroll
      for (u32 epi_tile = 0; epi_tile < EPI_TILES; ++epi_tile) {
        const float* v = kept[i / 2][i % 2][epi_tile];
        u32 words[4];
#pragma unroll
        for (u32 at = 0; at < 4; ++at) words[at] = divisor.codes(v[2 * at], v[2 * at + 1]) | divisor.codes(v[2 * at + 8], v[2 * at + 9]) << 16;
        gather_octets(words);
#pragma unroll
        for (u32 octet = 0; octet < 2; ++octet) {
          const u32 right = epi_tile * EPI_TILE_COLS + 32 * octet;
          STORE_IF(own_row + i % 2 * 8 < coord.tile.rows && col + right < coord.p.cols, "v2.b32 [%0], {%2, %3}", line + right,
                   "r"(words[2 * octet]), "r"(words[2 * octet + 1]));
        }
      }
    }
  }

 private:
  // Leaves quotients and scales of 1.
  DEVICE void divide_slowly(float (&scales)[HALVES][2]) {
#pragma unroll
    for (u32 i = 0; i < 2 * HALVES; ++i) {
      const Divisor divisor(scales[i / 2][i % 2]);
      scales[i / 2][i % 2] = 1.0f;
#pragma unroll
      for (u32 at = 0; at < 16 * EPI_TILES; ++at) kept[i / 2][i % 2][at / 16][at % 16] = divisor.quotient(kept[i / 2][i % 2][at / 16][at % 16]);
    }
  }

  // A lane comes with two codes from each of a row's eight octets of columns, where its word q has those of octets q and
  // q + 4. The quad's lane q leaves with those two octets whole.
  DEVICE void gather_octets(u32 (&words)[4]) const {
    auto address = [&](u32 word, u32 row) { return smem_address(buffer(own_warp)) + 128 * word + (row + 2 * word) % 8 * 16; };
    u32 of_lanes[4];
    __syncwarp();
    stmatrix<false>(address(lane_id() / 8, lane_id() % 8), words);
    __syncwarp();
    ld_shared_v4(address(lane_id() % 4, lane_id() / 4), reinterpret_cast<float*>(of_lanes));
#pragma unroll
    for (u32 i = 0; i < 4; ++i) words[i] = __byte_perm(of_lanes[i % 2 * 2], of_lanes[i % 2 * 2 + 1], i / 2 ? 0x7632 : 0x5410);
  }
};
