// ---- Parcels: the streams of one to three units, which share a buffer in shared memory ----
//
// A buffer is filled with a parcel's inputs well ahead of use, and the outputs are left in their place. Each back end
// has a `Berth` that moves them.

constexpr u32 BUFFERS = {{buffers}};
constexpr u32 PARCEL = {{parcel}};  // units in a buffer
constexpr u32 UNIT_BYTES = {{unit_bytes}};
constexpr bool UNROLLED = {{unrolled}};  // the loop over fragments

using Staging = char[BUFFERS][PARCEL * UNIT_BYTES];

// A division of bytes needs no wide multiply.
DEVICE u32 parcels_of(const Tile& tile) { return u8(ceil_div(tile.rows, FRAGMENT_ROWS) * UNITS + PARCEL - 1) / u8(PARCEL); }
DEVICE u32 buffer_of(Staging& staging, u32 buffer, u32 unit) { return address(staging[buffer]) + unit * UNIT_BYTES; }

// Calls `move(unit, spot)` for each unit of the tile's parcel number `index`.
template <class Move>
DEVICE void for_units(const Problem& p, const Tile& tile, u32 index, Move move) {
#pragma unroll
  for (u32 within = 0; within < PARCEL; ++within) {
    const u32 unit = index * PARCEL + within, col = tile.col + unit % UNITS * UNIT_COLS, row = tile.row + unit / UNITS * FRAGMENT_ROWS;
    move(within, Spot{WGRAD ? p.place(tile.group) : 0, col, row, tile.row + tile.rows});
  }
}

// A warpgroup's epilogue for one tile. `product(fragment, index)` gives it the product's values.
template <class Berth, class Product>
DEVICE void finish(const Arguments& arguments, const Problem& p, const Tile& tile, Berth& berth, u32 warp, Product product) {
  Epilogue epilogue;
  auto step = [&](u32 top) {
    Fragment fragment;
    product(fragment, top / FRAGMENT_ROWS);
#pragma unroll
    for (u32 unit = 0; unit < UNITS; ++unit) {
      const u32 within = (top / FRAGMENT_ROWS * UNITS + unit) % PARCEL;
      if (within == 0) berth.open_parcel();
      if (unit == 0) epilogue.empty_trays(arguments, {p, tile, warp, top});
      epilogue.compute({p, tile, warp, top, unit}, berth.hoisted(), buffer_of(berth.staging, berth.buffer(), within){{#if product}}, fragment + unit{{/if}});
      if (within == PARCEL - 1 || (unit == UNITS - 1 && top + FRAGMENT_ROWS >= tile.rows)) berth.close_parcel();
    }
    const u32 bottom = top + FRAGMENT_ROWS;
    epilogue.end_fragment(arguments, {p, tile, warp, top}, bottom % SUBTILE == 0 || bottom >= tile.rows);
  };
  berth.open_tile();
  if constexpr (UNROLLED) {
#pragma unroll
    for (u32 top = 0; top < MAX_ROWS; top += FRAGMENT_ROWS) {
      if (top >= tile.rows) break;
      step(top);
    }
  } else {
#pragma unroll 1
    for (u32 top = 0; top < tile.rows; top += FRAGMENT_ROWS) step(top);
  }
  epilogue.empty_trays(arguments, {p, tile, warp, ceil_div(tile.rows, FRAGMENT_ROWS) * FRAGMENT_ROWS});
}
