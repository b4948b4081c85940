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
  DEVICE u32 codes(float2 pair) const { return encode_pair<Element::E4m3>(fmaf(pair.x, high, pair.x * low), fmaf(pair.y, high, pair.y * low)); }
};

// A thread's pairs of one row, which it keeps until their scale is known. `make_suitable` leaves values and a scale that
// have the same quotients, and suit `FastDivisor`.
constexpr u32 KEPT_PAIRS = 8 * EPI_TILES;

struct KeptFloats {
  float2 pairs[KEPT_PAIRS];
  float largest = 0.0f;

  DEVICE void put(u32 at, float first, float second, bool counts) {
    pairs[at] = {first, second};
    if (counts) largest = maximum(maximum(largest, fabsf(first)), fabsf(second));
  }
  DEVICE float2 get(u32 at) const { return pairs[at]; }
  DEVICE float amax() const { return largest; }
  DEVICE void make_suitable(float& scale) {
    const Divisor divisor(scale);
    scale = 1.0f;
#pragma unroll
    for (float2& pair : pairs) pair = {divisor.quotient(pair.x), divisor.quotient(pair.y)};
  }
};

// The same for values that are first rounded to bf16. Of their scales, only the huge ones do not suit.
struct KeptBf16 {
  u32 pairs[KEPT_PAIRS], largest = 0;

  DEVICE void put(u32 at, float first, float second, bool counts) {
    pairs[at] = pack<bf16>(first, second);
    if (counts) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(pairs[at]));
  }
  DEVICE float2 get(u32 at) const { return {unpack<bf16>(pairs[at], 0), unpack<bf16>(pairs[at], 1)}; }
  DEVICE float amax() const { return maximum(fabsf(unpack<bf16>(largest, 0)), fabsf(unpack<bf16>(largest, 1))); }
  DEVICE void make_suitable(float& scale) {
    const float factor = FastDivisor::suits(scale) ? 1.0f : 0x1p-64f;
    scale *= factor;
#pragma unroll
    for (u32& pair : pairs) pair = pack<bf16>(factor * unpack<bf16>(pair, 0), factor * unpack<bf16>(pair, 1));
  }
};

template <class F, u32 HALVES, u32 OFFSET, class Kept = KeptFloats>
struct QuantizedStore : QuantizedOutput<F, HALVES> {
  using Values = float[HALVES][8];
  static_assert(F::BLOCK == 128 && F::PER_BYTE == 1 && SPANS_CLUSTER * sizeof(Exchange) == {{quant_warp_bytes}});

  Kept kept[HALVES][2];  // of each of the thread's two rows
  float amax[HALVES][2];
  u32 own_warp = uniform(threadIdx.x / 32), number;  // of the block, and of this fragment's exchange

  static DEVICE Exchange& exchange(u32 warp) {
    return reinterpret_cast<Exchange*>(all_shared + SHARED_BYTES + warp / 4 * QUANT_BUFFER_BYTES + OFFSET)[warp % 4];
  }

  static DEVICE void init(u32 thread) {
    if (SPANS_CLUSTER && thread < 8 * Exchange::SLOTS) mbarrier_init(exchange(thread % 8).arrived[thread / 8], 1), exchange(thread % 8).sent = 0;
  }

  DEVICE void write(const ThreadCoord& coord, const Values& values) {
#pragma unroll
    for (u32 i = 0; i < 4 * HALVES; ++i) {
      const float* pair = values[i / 4] + i % 4 * 2;
      kept[i / 4][i % 2].put(8 * coord.epi_tile + 2 * coord.patch + i / 2 % 2, pair[0], pair[1], coord.has_octet(i / 2 % 2));
    }
  }

  DEVICE void end_fragment(const ThreadCoord& coord) {
    if (!coord.ends_fragment()) return;
#pragma unroll
    for (u32 i = 0; i < 2 * HALVES; ++i) {
      float& own = amax[i / 2][i % 2] = kept[i / 2][i % 2].amax();
      own = maximum(own, __shfl_xor_sync(ALL_LANES, own, 1));
      own = maximum(own, __shfl_xor_sync(ALL_LANES, own, 2));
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
    if (!__all_sync(ALL_LANES, all_suit))
#pragma unroll
      for (u32 i = 0; i < 2 * HALVES; ++i) kept[i / 2][i % 2].make_suitable(scales[i / 2][i % 2]);
    char* codes = ptr_add(to.packed + mul_wide(coord.tile.row, to.pitch), own_row * u32(to.pitch) + col);
#pragma unroll
    for (u32 i = 0; i < 2 * HALVES; ++i) {
      const FastDivisor divisor(scales[i / 2][i % 2]);
      char* line = ptr_add(codes, i % 2 * 8 * u32(to.pitch) + i / 2 * coord.p.cols);
#pragma unroll
      for (u32 epi_tile = 0; epi_tile < EPI_TILES; ++epi_tile) {
        auto of_octet = [&](u32 octet) { return divisor.codes(kept[i / 2][i % 2].get(8 * epi_tile + octet)); };
        u32 words[4];
#pragma unroll
        for (u32 at = 0; at < 4; ++at) words[at] = of_octet(at) | of_octet(at + 4) << 16;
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
  // A lane comes with two codes from each of a row's eight octets of columns, where its word q has those of octets q and
  // q + 4. The quad's lane q leaves with those two octets whole.
  static DEVICE void gather_octets(u32 (&words)[4]) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {  // a transpose of 4 x 4 words
      const u32 bit = 1 + i / 2, low = bit == 1 ? i % 2 * 2 : i % 2;
      u32 &first = words[low], &second = words[low + bit];
      const bool is_upper = lane_id() & bit;
      const u32 received = __shfl_xor_sync(ALL_LANES, is_upper ? first : second, bit);
      first = is_upper ? received : first, second = is_upper ? second : received;
    }
    const u32 of_lanes[4] = {words[0], words[1], words[2], words[3]};
#pragma unroll
    for (u32 i = 0; i < 4; ++i) words[i] = __byte_perm(of_lanes[i % 2 * 2], of_lanes[i % 2 * 2 + 1], i / 2 ? 0x7632 : 0x5410);
  }
};
