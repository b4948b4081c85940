// ---- Quantised outputs with the rows on N ----
//
// The elements of a row that share a scale are spread over several warps. So one or two cooperating warpgroups write a
// fragment to a *quantisation buffer* in shared memory, in the output's own order, and each thread reads back whole runs.

constexpr u32 COOPERATING_WGS = {{cooperating_wgs}};

DEVICE u32 own_quant_buffer() { return STORED ? 0 : threadIdx.x / (128 * COOPERATING_WGS); }
DEVICE u32 cols_before_own() { return threadIdx.x / 128 % COOPERATING_WGS * WG_TILE_COLS; }
DEVICE void sync_quant_buffer() { asm volatile("bar.sync %0, %1;" ::"r"(3 + own_quant_buffer()), "n"(128 * COOPERATING_WGS) : "memory"); }

template <class F, u32 HALVES, u32 OFFSET>
struct QuantizedStore : QuantizedOutput<F, HALVES> {
  using Output = QuantizedOutput<F, HALVES>;
  using Values = float[HALVES][8];
  static constexpr u32 COLS = COOPERATING_WGS * WG_TILE_COLS, WIDTH = HALVES * COLS, PITCH = WIDTH + 4;  // padded against bank conflicts
  static constexpr u32 RUNS = EPI_TILES * HALVES;

  static DEVICE u32 address_of(u32 row, u32 at) {
    return smem_address(all_shared) + SHARED_BYTES + own_quant_buffer() * QUANT_BUFFER_BYTES + OFFSET + 4 * (row * PITCH + at);
  }

  static DEVICE void write(const ThreadCoord& coord, const Values& values) {
#pragma unroll
    for (int i = 0; i < 8 * HALVES; ++i) {
      const u32 col = cols_before_own() + coord.tile_col(i % 8), at = HALVES == 1 ? col : position(COLS, col, i / 8);
      st_shared(address_of(coord.epi_row(i % 8), at), __float_as_uint(values[i / 8][i % 8]));
    }
  }

  // The thread's runs of the previous fragment. They are quantised alongside the next fragment's arithmetic, so that each
  // hides the other's latencies.
  Run runs[RUNS] = {};

  static DEVICE u32 own_row(u32 run) { return threadIdx.x % (128 * COOPERATING_WGS) / (WIDTH / 8) + run * FRAGMENT_ROWS / RUNS; }
  static DEVICE u32 own_col() { return threadIdx.x % (WIDTH / 8) * 8; }

  DEVICE void end_fragment(const ThreadCoord&) {
    sync_quant_buffer();
#pragma unroll
    for (u32 i = 0; i < 2 * RUNS; ++i) ld_shared_v4(address_of(own_row(i / 2), own_col() + i % 2 * 4), runs[i / 2] + i % 2 * 4);
    sync_quant_buffer();
  }

  // Quantises and stores the runs that were read back: those of the fragment that ends where `coord` begins.
  DEVICE void flush(const ThreadCoord& coord, const Destination& to) const {
    constexpr bool IS_SPLIT = HALVES == 2 && INTERLEAVE == 0;
    const u32 own = own_col(), left = coord.tile.col - cols_before_own(), cols = coord.p.cols;
    const u32 at = IS_SPLIT ? own / COLS * cols + left + own % COLS : HALVES * left + own;
    const bool has_cols = IS_SPLIT ? left + own % COLS < cols : at < HALVES * cols;
#pragma unroll
    for (u32 i = 0; i < RUNS; ++i) {
      const u32 below = coord.top - FRAGMENT_ROWS + own_row(i);
      const Encoded<F> encoded(to, runs[i], amax_of<Output::BLOCK / 8>(runs[i], has_cols), Output::outer_scale(to));
      Output::store(to, encoded, coord.tile.row, below, at, has_cols && below < coord.tile.rows);
    }
  }
};
