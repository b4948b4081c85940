// ---- Trays: outputs that are quantised on the way out ----
//
// A block of one row is spread over several warps. So a *team* of one or two warpgroups lays a fragment on a tray in
// shared memory, in the output's own order, and each thread takes back whole runs.

constexpr u32 TEAM = {{team}};
constexpr u32 TRAY_BYTES = {{tray_bytes}};  // of one team

extern __shared__ __align__(1024) char all_shared[];

DEVICE u32 own_team() { return STORED ? 0 : threadIdx.x / (128 * TEAM); }
DEVICE u32 cols_before_own() { return threadIdx.x / 128 % TEAM * TILE_COLS; }
DEVICE void sync_team() { asm volatile("bar.sync %0, %1;" ::"r"(3 + own_team()), "n"(128 * TEAM) : "memory"); }

template <class F, u32 HALVES, u32 OFFSET>
struct Tray {
  using Values = float[HALVES][8];
  static constexpr u32 COLS = TEAM * TILE_COLS, WIDTH = HALVES * COLS, PITCH = WIDTH + 4;  // no two rows on one bank
  static constexpr u32 RUNS = UNITS * HALVES, BLOCK = F::BLOCK ? F::BLOCK : 8;

  static DEVICE u32 address_of(u32 row, u32 at) { return address(all_shared) + SHARED_BYTES + own_team() * TRAY_BYTES + OFFSET + 4 * (row * PITCH + at); }
  static DEVICE float wide_scale(const Destination& to) { return F::BLOCK && !F::HAS_TENSOR_SCALE ? 1.0f : to.given.at<F>(0); }

  static DEVICE void write(const Site& site, const Values& values) {
#pragma unroll
    for (int i = 0; i < 8 * HALVES; ++i) {
      const u32 col = cols_before_own() + site.tile_col(i % 8), at = HALVES == 1 ? col : position(COLS, col, i / 8);
      store_word(address_of(site.unit_row(i % 8), at), __float_as_uint(values[i / 8][i % 8]));
    }
  }

  // The thread's runs of the fragment before. They are quantised beside the next one's arithmetic, so that each hides
  // the other's latencies.
  Run runs[RUNS] = {};

  static DEVICE u32 own_row(u32 run) { return threadIdx.x % (128 * TEAM) / (WIDTH / 8) + run * FRAGMENT_ROWS / RUNS; }
  static DEVICE u32 own_place() { return threadIdx.x % (WIDTH / 8) * 8; }

  DEVICE void take() {
    sync_team();
#pragma unroll
    for (u32 i = 0; i < 2 * RUNS; ++i) load_floats(address_of(own_row(i / 2), own_place() + i % 2 * 4), runs[i / 2] + i % 2 * 4);
    sync_team();
  }

  // `at` counts elements from the start of the row, which lies so many `below` the row `first`.
  static DEVICE void store(const Destination& to, const Encoded<F>& encoded, u32 first, u32 below, u32 at, bool exists) {
    encoded.store_codes(advanced(to.codes + times(first, to.pitch), below * u32(to.pitch) + at / F::PER_BYTE), exists);
    store_scale<F>(to.scales, (first + below) * to.scales.line + at / BLOCK * to.scales.block, encoded.scale, exists && F::BLOCK && at % BLOCK == 0);
  }

  // The runs are of the fragment that ends where `site` begins.
  DEVICE void empty(const Site& site, const Destination& to) const {
    constexpr bool IS_SPLIT = HALVES == 2 && INTERLEAVE == 0;
    const u32 own = own_place(), left = site.tile.col - cols_before_own(), cols = site.p.cols;
    const u32 at = IS_SPLIT ? own / COLS * cols + left + own % COLS : HALVES * left + own;
    const bool has_cols = IS_SPLIT ? left + own % COLS < cols : at < HALVES * cols;
#pragma unroll
    for (u32 i = 0; i < RUNS; ++i) {
      const u32 below = site.top - FRAGMENT_ROWS + own_row(i);
      const Encoded<F> encoded(runs[i], amax_of<BLOCK / 8>(runs[i], has_cols), wide_scale(to));
      store(to, encoded, site.tile.row, below, at, has_cols && below < site.tile.rows);
    }
  }

  // Rows from `from` on are zeros, and a given scale becomes a part of the output.
  static DEVICE void clear(const Destination& to, const Problem& p, u32 from, u64 thread, u64 threads) {
    const Encoded<F> zeros(Run{}, 0.0f, wide_scale(to));
    if (thread == 0 && F::HAS_TENSOR_SCALE) *to.scales.of_tensor = canonical(wide_scale(to));
    store_scale<F>(to.scales, 0, zeros.scale, thread == 0 && !F::BLOCK);
#pragma unroll 1
    for (u64 row = from + thread / 32; row < p.rows; row += threads / 32)
#pragma unroll 1
      for (u32 at = 8 * lane_id(); at < HALVES * p.cols; at += 8 * 32) store(to, zeros, row, 0, at, true);
  }
};
