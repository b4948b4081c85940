// ---- The tile scheduler: order {{order}} ----
//
// It turns a tile's index into its place, from the offsets alone. A group's rows are split into row tiles, and `band` row
// tiles in a run are a *band*, which shares L2. The loops outside `group` pick a *sweep*: a range of row tiles by a range of
// column tiles. The scheduler visits every group's part of one sweep before it starts the next.

enum Coverage { ALL, BAND, ONE };               // how much of an axis a sweep covers
enum Nest { COL_FIRST, BANDED, COL_LAST };  // where `col` stands among `band` and `row`

constexpr Coverage SWEEP_ROWS = {{sweep_rows}}, SWEEP_COLS = {{sweep_cols}};
constexpr Nest NEST = {{nest}};
constexpr bool EVEN_BANDS = {{even_bands}};  // a group's bands are made about equally tall
constexpr bool MIX = {{mix}};                // light groups are spread among the heavy ones
constexpr u32 GRAIN = {{grain}};             // tiles start at multiples of this from their group's first row
constexpr bool DYNAMIC = {{dynamic}};        // clusters claim tiles from a counter; otherwise they take every n-th
constexpr u32 LIGHT_TAIL = {{light_tail}};

struct TileIndex { u32 row, col; };
struct Range { u32 first, count; };

// Tile number `index` of `rows` x `cols` tiles, where rows vary fastest inside each band.
DEVICE TileIndex banded(u32 index, u32 rows, u32 cols, u32 band) {
  band = NEST == COL_FIRST ? rows : NEST == COL_LAST ? 1 : band;
  u32 above = fast_div(index, band * cols) * band, inside = index - above * cols, band_rows = min(band, rows - above);
  u32 col = fast_div(inside, band_rows);
  return {above + inside - col * band_rows, col};
}

// A weight gradient's tiles divide the group's matrix, and the group's size is their K.
DEVICE u32 extent_of(const Problem& p, u32 size) { return WGRAD ? p.k : size; }
DEVICE u32 row_tiles_of(const Problem& p, u32 size) { return fast_ceil_div(extent_of(p, size), MAX_ROWS); }

// A *light* group is bound by memory: each of its weights is used once, or each of its gradients is a short sum.
DEVICE bool is_light(u32 size) { return MIX && size <= MAX_ROWS; }

struct Sweep {
  TileIndex at;
  DEVICE Range rows(const Problem& p, u32 size) const {
    u32 all = row_tiles_of(p, size), step = SWEEP_ROWS == BAND ? p.band : 1, first = min(at.row * step, all);
    return SWEEP_ROWS == ALL ? Range{0, all} : Range{first, min(step, all - first)};
  }
  DEVICE Range cols(const Problem& p) const { return SWEEP_COLS == ALL ? Range{0, p.col_tiles} : Range{at.col, 1}; }
};

DEVICE Sweep sweep_number(const Problem& p, u32 number, u32 max_row_tiles) {
  if constexpr (SWEEP_ROWS == ALL) return { {0, number} };
  else if constexpr (SWEEP_COLS == ALL) return { {number, 0} };
  else if constexpr (SWEEP_ROWS == BAND) return {banded(number, fast_ceil_div(max_row_tiles, p.band), p.col_tiles, 1)};
  else return {banded(number, max_row_tiles, p.col_tiles, p.band)};
}

struct Found { Sweep sweep; u32 group, start, size, tiles_left; };

// The tiles of the light groups, or of the heavy ones, in order. A whole warp searches it by a prefix sum, a group a lane.
template <bool LIGHT>
struct TileQueue {
  u32 sweeps, next, passed, start, size, tiles_through;

  DEVICE Found find(const Problem& p, u32 index, u32 max_row_tiles) {  // `index` never decreases
    for (u32 lane = lane_id(); index >= passed; next += 32) {
      if ((SWEEP_ROWS != ALL || SWEEP_COLS != ALL) && next >= p.groups) next = 0, ++sweeps;
      Sweep sweep = sweep_number(p, sweeps, max_row_tiles);
      start = start_of(p, next + lane);
      size = start_of(p, next + lane + 1) - start;
      tiles_through = is_light(size) == LIGHT && next + lane < p.groups ? sweep.rows(p, size).count * sweep.cols(p).count : 0;
      for (int by = 1; by < 32; by *= 2) {
        u32 below = __shfl_up_sync(ALL_LANES, tiles_through, by);
        if (lane >= by) tiles_through += below;
      }
      tiles_through += passed;
      passed = uniform(tiles_through, 31);
    }
    u32 owner = __popc(__ballot_sync(ALL_LANES, tiles_through <= index));
    return {sweep_number(p, sweeps, max_row_tiles), next - 32 + owner, uniform(start, owner), uniform(size, owner),
            uniform(tiles_through, owner) - index};
  }
};

// A whole cluster's tile, and the first row and size of its group.
struct WorkTileInfo { Tile tile; u32 start, size; };

struct TileScheduler {
  u32 total, heavies, max_row_tiles;
  u32 light_share;  // the fraction of tiles that are light, out of 2^16, until the heavy ones run out
  TileQueue<true> light;
  TileQueue<false> heavy;

  TileScheduler() = default;
  // Counts the tiles. With bad offsets there are none.
  DEVICE TileScheduler(const Problem& p, u32 clusters) : light{}, heavy{} {
    u32 lights = heavies = max_row_tiles = 0;
    bool valid = true;
#pragma unroll 1
    for (u32 first = lane_id(); first - lane_id() < p.groups; first += 4 * 32) {
      u32 starts[4], ends[4];  // all loads first, so that they overlap
#pragma unroll
      for (u32 i = 0; i < 4; ++i) starts[i] = start_of(p, first + 32 * i), ends[i] = start_of(p, first + 32 * i + 1);
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 size = ends[i] - starts[i], rows = first + 32 * i < p.groups ? row_tiles_of(p, size) : 0;
        lights += is_light(size) ? rows : 0, heavies += is_light(size) ? 0 : rows;
        max_row_tiles = max(max_row_tiles, rows), valid &= is_valid_range(p, starts[i], ends[i]);
      }
    }
    lights = __reduce_add_sync(ALL_LANES, lights) * p.col_tiles, heavies = __reduce_add_sync(ALL_LANES, heavies) * p.col_tiles;
    max_row_tiles = __reduce_max_sync(ALL_LANES, max_row_tiles), valid = __all_sync(ALL_LANES, valid);
    total = valid ? lights + heavies : 0;
    if (!valid && blockIdx.x == 0) report_bad_offsets(p);
    // LIGHT_TAIL light tiles a cluster are kept for the end, where short tiles even out the finish. The division is in
    // integers and rounds down, so that the host's model of this order can match it.
    u32 mixed_lights = lights - min(lights, LIGHT_TAIL * clusters), mixed = mixed_lights + heavies, shift = max(16 - __clz(mixed), 0);
    light_share = fast_div(mixed_lights >> shift << 16, (mixed >> shift) + 1);
  }

  DEVICE u32 heavies_before(u32 index) const { return min(heavies, index - (index >> 16) * light_share - (u16(index) * light_share >> 16)); }

  // A group gets as few row tiles as it can, of near-equal height.
  DEVICE WorkTileInfo get_work(const Problem& p, u32 index) {
    u32 before = heavies_before(index), after = heavies_before(index + 1);
    Found at = !MIX ? heavy.find(p, index, max_row_tiles)
               : after > before ? heavy.find(p, before, max_row_tiles) : light.find(p, index - before, max_row_tiles);
    Range rows = at.sweep.rows(p, at.size), cols = at.sweep.cols(p);
    u32 band = EVEN_BANDS ? fast_ceil_div(rows.count, fast_ceil_div(rows.count, p.band)) : p.band;
    TileIndex in_sweep = banded(rows.count * cols.count - at.tiles_left, rows.count, cols.count, band);
    u32 extent = extent_of(p, at.size), height = fast_ceil_div(extent, row_tiles_of(p, at.size) * GRAIN) * GRAIN;
    u32 top = (rows.first + in_sweep.row) * height, first_row = WGRAD ? 0 : at.start;
    return { {at.group, (cols.first + in_sweep.col) * p.cluster * BLOCK_COLS, first_row + top, min(height, extent - top)}, at.start, at.size};
  }
};

// The index of a cluster's next tile. One claim follows each tile, so the very last claim wraps the counter back to 0.
DEVICE u32 claim_next_index(const Problem& p, u32 index, u32 total, u32 clusters) {
  if (lane_id() == 0) index = clusters + (DYNAMIC ? atomicInc(p.counter, total - 1) : index);
  return uniform(index);
}
