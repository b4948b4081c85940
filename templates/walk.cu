// ---- The walk: order {{order}} ----
//
// A group's rows are *cut* into row tiles. The loops outside `group` pick a *sweep*: a span of cuts by a span of column
// tiles. The walk visits each group's share of one sweep before it starts the next.

enum Span { ALL, BAND, ONE };               // how much of an axis a sweep covers
enum Nest { COL_FIRST, BANDED, COL_LAST };  // where `col` stands among `band` and `row`

constexpr Span SWEEP_CUTS = {{sweep_cuts}}, SWEEP_COLS = {{sweep_cols}};
constexpr Nest NEST = {{nest}};
constexpr bool EVEN_BANDS = {{even_bands}};  // bands shrink until a group's are all about the same
constexpr bool MIX = {{mix}};                // light groups are spread among the heavy ones
constexpr u32 GRAIN = {{grain}};             // tiles start at multiples of this from their group's first row
constexpr bool DYNAMIC = {{dynamic}};        // clusters draw tiles from a counter; otherwise they stride through the walk
constexpr u32 KEPT_LIGHTS = {{kept_lights}};

struct Cell { u32 cut, col; };
struct Window { u32 first, count; };

// The cell number `index` of `cuts` x `cols`, where cuts vary fastest inside each band.
DEVICE Cell banded(u32 index, u32 cuts, u32 cols, u32 band) {
  band = NEST == COL_FIRST ? cuts : NEST == COL_LAST ? 1 : band;
  u32 above = quotient(index, band * cols) * band, inside = index - above * cols, tall = min(band, cuts - above);
  u32 col = quotient(inside, tall);
  return {above + inside - col * tall, col};
}

// A weight gradient's tiles cut the group's matrix, and the group's rows are the length of their products.
DEVICE u32 extent_of(const Problem& p, u32 size) { return WGRAD ? p.k : size; }
DEVICE u32 cuts_of(const Problem& p, u32 size) { return ceil_quotient(extent_of(p, size), MAX_ROWS); }

// A light group waits on memory: each of its weights is used once, or each of its gradients is a short sum.
DEVICE bool is_light(u32 size) { return MIX && size <= MAX_ROWS; }

struct Sweep {
  Cell at;
  DEVICE Window cuts(const Problem& p, u32 size) const {
    u32 all = cuts_of(p, size), step = SWEEP_CUTS == BAND ? p.band : 1, first = min(at.cut * step, all);
    return SWEEP_CUTS == ALL ? Window{0, all} : Window{first, min(step, all - first)};
  }
  DEVICE Window cols(const Problem& p) const { return SWEEP_COLS == ALL ? Window{0, p.col_tiles} : Window{at.col, 1}; }
};

DEVICE Sweep sweep_number(const Problem& p, u32 number, u32 most_cuts) {
  if constexpr (SWEEP_CUTS == ALL) return { {0, number} };
  else if constexpr (SWEEP_COLS == ALL) return { {number, 0} };
  else if constexpr (SWEEP_CUTS == BAND) return {banded(number, ceil_quotient(most_cuts, p.band), p.col_tiles, 1)};
  else return {banded(number, most_cuts, p.col_tiles, p.band)};
}

struct Place { Sweep sweep; u32 group, start, size, tiles_left; };

// The tiles of the light groups, or of the others, in order. A whole warp searches it, a group a lane.
template <bool LIGHT>
struct Queue {
  u32 sweeps, next, passed, start, size, upto;

  DEVICE Place find(const Problem& p, u32 index, u32 most_cuts) {  // `index` never decreases
    for (u32 lane = lane_id(); index >= passed; next += 32) {
      if ((SWEEP_CUTS != ALL || SWEEP_COLS != ALL) && next >= p.groups) next = 0, ++sweeps;
      Sweep sweep = sweep_number(p, sweeps, most_cuts);
      start = start_of(p, next + lane);
      size = start_of(p, next + lane + 1) - start;
      upto = is_light(size) == LIGHT && next + lane < p.groups ? sweep.cuts(p, size).count * sweep.cols(p).count : 0;
      for (int by = 1; by < 32; by *= 2) {
        u32 below = __shfl_up_sync(ALL_LANES, upto, by);
        if (lane >= by) upto += below;
      }
      upto += passed;
      passed = uniform(upto, 31);
    }
    u32 owner = __popc(__ballot_sync(ALL_LANES, upto <= index));
    return {sweep_number(p, sweeps, most_cuts), next - 32 + owner, uniform(start, owner), uniform(size, owner),
            uniform(upto, owner) - index};
  }
};

// A whole cluster's tile, and the rows of its group.
struct Job { Tile tile; u32 start, size; };

struct Walk {
  u32 total, heavies, most_cuts;
  u32 share;  // of 2^16: how much of the walk is light, until the heavy tiles run out
  Queue<true> light;
  Queue<false> heavy;

  Walk() = default;
  // Counts the tiles. With bad offsets there are none.
  DEVICE Walk(const Problem& p, u32 walkers) : light{}, heavy{} {
    u32 lights = heavies = most_cuts = 0;
    bool sound = true;
#pragma unroll 4
    for (u32 group = lane_id(); group < p.groups; group += 32) {
      u32 start = start_of(p, group), end = start_of(p, group + 1), cuts = cuts_of(p, end - start);
      lights += is_light(end - start) ? cuts : 0, heavies += is_light(end - start) ? 0 : cuts;
      most_cuts = max(most_cuts, cuts), sound &= is_sound(p, start, end);
    }
    lights = __reduce_add_sync(ALL_LANES, lights) * p.col_tiles, heavies = __reduce_add_sync(ALL_LANES, heavies) * p.col_tiles;
    most_cuts = __reduce_max_sync(ALL_LANES, most_cuts), sound = __all_sync(ALL_LANES, sound);
    total = sound ? lights + heavies : 0;
    if (!sound && blockIdx.x == 0) report_bad_offsets(p);
    // Some light tiles are kept for the end, where short tiles even out the finish. The division is in integers, and
    // rounds down, so that the host can do the same.
    u32 spread = lights - min(lights, KEPT_LIGHTS * walkers), mixed = spread + heavies, shift = max(16 - __clz(mixed), 0);
    share = quotient(spread >> shift << 16, (mixed >> shift) + 1);
  }

  DEVICE u32 heavies_before(u32 index) const { return min(heavies, index - (index >> 16) * share - (u16(index) * share >> 16)); }

  // The fewest cuts, of near-equal height.
  DEVICE Job job(const Problem& p, u32 index) {
    u32 before = heavies_before(index), after = heavies_before(index + 1);
    Place at = !MIX ? heavy.find(p, index, most_cuts)
               : after > before ? heavy.find(p, before, most_cuts) : light.find(p, index - before, most_cuts);
    Window cuts = at.sweep.cuts(p, at.size), cols = at.sweep.cols(p);
    u32 band = EVEN_BANDS ? ceil_quotient(cuts.count, ceil_quotient(cuts.count, p.band)) : p.band;
    Cell cell = banded(cuts.count * cols.count - at.tiles_left, cuts.count, cols.count, band);
    u32 extent = extent_of(p, at.size), height = ceil_quotient(extent, cuts_of(p, at.size) * GRAIN) * GRAIN;
    u32 top = (cuts.first + cell.cut) * height, first_row = WGRAD ? 0 : at.start;
    return { {at.group, (cols.first + cell.col) * p.cluster * BLOCK_COLS, first_row + top, min(height, extent - top)}, at.start, at.size};
  }
};

// The index of a cluster's next tile. One draw follows each tile, so the last of all wraps the counter back to 0.
DEVICE u32 next_index(const Problem& p, u32 index, u32 total, u32 clusters) {
  if (lane_id() == 0) index = clusters + (DYNAMIC ? atomicInc(p.counter, total - 1) : index);
  return uniform(index);
}
