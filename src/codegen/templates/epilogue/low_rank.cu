// ---- A low-rank product, which is added to each fragment before the epilogue reads it ----
//
// A fragment lies as mma.sync's accumulators do, so this serves every mainloop. The factors are small, and go from global
// memory straight into registers. The order of K is free if both factors share it, so a lane takes four neighbouring ranks.

struct LowRank {
{{fields.LowRank}}
};

struct LowRankProduct {
  using Cols = uint2[2][2];  // of each half, a lane's two columns
  using Rows = uint2[2];
  const LowRank& factors;
  const Problem& p;
  const Tile& tile;
  u32 warp;
  Cols first_cols;  // the first 16 ranks stay in registers, and their rows are loaded a fragment ahead
  Rows first_rows;

  DEVICE LowRankProduct(const LowRank& factors, const Problem& p, const Tile& tile, u32 warp) : factors(factors), p(p), tile(tile), warp(warp) {
    load(first_cols, 0), load(first_rows, 0, 0);
  }

  // For each fragment, in ascending order.
  DEVICE void add_to(Fragment& fragment, u32 top) {
    multiply(fragment, first_cols, first_rows);
    load(first_rows, top + FRAGMENT_ROWS, 0);
#pragma unroll 1
    for (u32 quad = 4; quad < factors.quads; quad += 4) {
      Cols cols;
      Rows rows;
      load(cols, quad), load(rows, top, quad), multiply(fragment, cols, rows);
    }
  }

 private:
  DEVICE uint2 own_quad(const uint2* lines, u32 line, u32 pitch, bool exists, u32 first) const {
    const u32 quad = first + lane_id() % 4;
    return exists && quad < factors.quads ? __ldg(ptr_add(lines, line * pitch + quad)) : uint2{};
  }

  DEVICE void load(Cols& to, u32 quad) const {
    const uint2* matrix = ptr_add(factors.cols, tile.group * factors.group_pitch);
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      const u32 half = i / 2, col = tile.col + ThreadCoord{p, tile, warp, 0, half % EPI_TILES}.tile_col(i % 2 * 2);
      to[half][i % 2] = own_quad(matrix, PRODUCT_HALVES == 2 ? position(p.cols, col, half) : col, factors.col_pitch, col < p.cols, quad);
    }
  }

  DEVICE void load(Rows& to, u32 top, u32 quad) const {
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
      const u32 row = top + 8 * i + lane_id() / 4;
      to[i] = own_quad(factors.rows, tile.row + row, factors.row_pitch, row < tile.rows, quad);
    }
  }

  static DEVICE void multiply(Fragment& fragment, const Cols& cols, const Rows& rows) {
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
      float* d = fragment[i / 2] + i % 2 * 4;
      const uint2 (&a)[2] = cols[i / 2], b = rows[i % 2];
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{{low_rank}}.{{low_rank}}.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0].x), "r"(a[1].x), "r"(a[0].y), "r"(a[1].y), "r"(b.x), "r"(b.y));
    }
  }
};
