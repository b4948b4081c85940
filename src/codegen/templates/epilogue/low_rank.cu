// ---- A low-rank product, which is added to each fragment before the epilogue reads it ----
//
// A fragment lies as mma.sync's accumulators do, so this serves every mainloop. The factors are small, and go from global
// memory straight into registers. The order of K is free if both factors share it, so a lane takes four neighbouring ranks.

struct LowRank {
{{fields.LowRank}}
};

struct LowRankProduct {
  static constexpr bool LOOPS = {{low_rank.loops}};  // whether the rank is above 16
  using Cols = uint2[2][2];  // of each half, a lane's two columns
  using Rows = uint2[2];
  const LowRank& factors;
  const Problem& p;
  const Tile& tile;
  u32 warp;
  const uint2* own_row;  // the lane's first in the current fragment
  i32 rows_left;         // from there on
  Cols first_cols;       // the first 16 ranks stay in registers, and their rows are loaded a fragment ahead
  Rows first_rows;

  DEVICE LowRankProduct(const LowRank& factors, const Problem& p, const Tile& tile, u32 warp)
      : factors(factors), p(p), tile(tile), warp(warp),
        own_row(ptr_add(factors.rows, (tile.row + lane_id() / 4) * factors.row_pitch + lane_id() % 4)),
        rows_left(has_quad(0) ? tile.rows - lane_id() / 4 : 0) {
    load(first_cols, 0), load(first_rows, 0);
  }

  // For each fragment, in ascending order.
  DEVICE void add_to(Fragment& fragment) {
    multiply(fragment, first_cols, first_rows);
#pragma unroll 1
    for (u32 quad = 4; LOOPS && quad < factors.quads; quad += 4) {
      Cols cols;
      Rows rows;
      load(cols, quad), load(rows, quad), multiply(fragment, cols, rows);
    }
    own_row = ptr_add(own_row, FRAGMENT_ROWS * factors.row_pitch), rows_left -= FRAGMENT_ROWS;
    load(first_rows, 0);
  }

 private:
  // Of the four quads from `first` on, each lane takes one.
  DEVICE bool has_quad(u32 first) const { return first + lane_id() % 4 < factors.quads; }

  DEVICE void load(Cols& to, u32 first) const {
    const uint2* matrix = ptr_add(factors.cols, tile.group * factors.group_pitch + first + lane_id() % 4);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 half = i / 2, col = tile.col + ThreadCoord{p, tile, warp, 0, half % EPI_TILES}.tile_col(i % 2 * 2);
      const u32 line = PRODUCT_HALVES == 2 ? position(p.cols, col, half) : col;
      to[half][i % 2] = col < p.cols && has_quad(first) ? __ldg(ptr_add(matrix, line * factors.col_pitch)) : uint2{};
    }
  }

  DEVICE void load(Rows& to, u32 first) const {
#pragma unroll
    for (i32 i = 0; i < 2; ++i)
      to[i] = 8 * i < rows_left && (!first || has_quad(first)) ? __ldg(ptr_add(own_row, 8 * i * factors.row_pitch + first)) : uint2{};
  }

  static DEVICE void multiply(Fragment& fragment, const Cols& cols, const Rows& rows) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      float* d = fragment[i / 2] + i % 2 * 4;
      const uint2 (&a)[2] = cols[i / 2], b = rows[i % 2];
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{low_rank.dtype}}.{{low_rank.dtype}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0].x), "r"(a[1].x), "r"(a[0].y), "r"(a[1].y), "r"(b.x), "r"(b.y));
    }
  }
};
