// ---- The dock: where a consumer warpgroup and its ferry warp hand buffers to each other ----
//
// The ferry fills a buffer with the inputs of a *parcel* of units, well ahead of use. The consumer leaves the outputs
// in their place, and the ferry ships them. So consumers never wait for global memory, nor for each other.

constexpr u32 BUFFERS = {{buffers}};
constexpr u32 PARCEL = {{parcel}};  // units in a buffer
constexpr u32 UNIT_BYTES = {{unit_bytes}}, FETCHED_BYTES = {{fetched_bytes}};  // of one unit: all of it, and its inputs
constexpr bool UNROLLED = {{unrolled}};  // the loop over fragments

using Staging = char[BUFFERS][PARCEL * UNIT_BYTES];

struct Dock {
  Barrier ready[BUFFERS], done[BUFFERS];  // for the consumer, and for the ferry
  Barrier primed;                         // `hoisted` is filled
  Hoisted hoisted;

  DEVICE void open() {
    for (u32 buffer = 0; buffer < BUFFERS; ++buffer) init(ready[buffer], 1), init(done[buffer], 4);
    init(primed, 32);
  }
};

// One side's place at a dock. Both sides count parcels and tiles from the kernel's start.
struct Berth {
  Dock& dock;
  Staging& staging;
  u32 parcels = 0, tiles = 0;

  DEVICE u32 buffer(u32 parcel, u32 unit) const { return address(staging[parcel % BUFFERS]) + unit % PARCEL * UNIT_BYTES; }
};

// Calls `move(buffer, spot)` for each unit of the tile's parcel number `index`.
template <class Move>
DEVICE void for_units(const Berth& berth, const Problem& p, const Tile& tile, u32 index, Move move) {
#pragma unroll
  for (u32 within = 0; within < PARCEL; ++within) {
    u32 unit = index * PARCEL + within;
    move(berth.buffer(berth.parcels + index, within),
         {WGRAD ? p.place(tile.group) : 0, tile.col + unit % UNITS * UNIT_COLS, tile.row + unit / UNITS * FRAGMENT_ROWS, tile.row + tile.rows});
  }
}

// The ferry's work for one tile.
DEVICE void carry(const Arguments& arguments, const Problem& p, const Tile& tile, Berth& berth) {
  const u32 count = ceil_div(tile.rows, FRAGMENT_ROWS) * (UNITS / PARCEL);
  auto offer = [&](u32 index) {
    Barrier& ready = berth.dock.ready[(berth.parcels + index) % BUFFERS];
    arrive_expecting(ready, PARCEL * FETCHED_BYTES);
    for_units(berth, p, tile, index, [&](u32 buffer, Spot spot) { Epilogue::fetch(arguments, buffer, spot, ready); });
  };
#pragma unroll 1
  for (u32 index = 0; index < min(count, BUFFERS); ++index)
    if (elect()) offer(index);
  if constexpr (HOISTS) hoist(arguments, p, tile, berth.dock.hoisted), arrive(berth.dock.primed);
#pragma unroll 1
  for (u32 index = 0; index < count; ++index) {
    u32 parcel = berth.parcels + index;
    wait(berth.dock.done[parcel % BUFFERS], parcel / BUFFERS);
    if (elect()) {
      for_units(berth, p, tile, index, [&](u32 buffer, Spot spot) { Epilogue::ship(arguments, buffer, spot); });
      commit_stores(), wait_for_stores();
      if (index + BUFFERS < count) offer(index + BUFFERS);
    }
  }
  berth.parcels += count;
}

// The consumer's work for one tile. `product(fragment, index)` gives it the product's values.
template <class Product>
DEVICE void finish(const Arguments& arguments, const Problem& p, const Tile& tile, Berth& berth, u32 warp, Product product) {
  Epilogue epilogue;
  auto step = [&](u32 top) {
    Fragment fragment;
    product(fragment, top / FRAGMENT_ROWS);
#pragma unroll
    for (u32 unit = 0; unit < UNITS; ++unit) {
      u32 parcel = berth.parcels;
      if (unit % PARCEL == 0) wait(berth.dock.ready[parcel % BUFFERS], parcel / BUFFERS);
      epilogue.compute({p, tile, warp, top, unit}, berth.dock.hoisted, berth.buffer(parcel, unit){{#if product}}, fragment + unit{{/if}});
      if (unit % PARCEL == PARCEL - 1) {
        show_to_copy_engine(), __syncwarp();
        if (lane_id() == 0) arrive(berth.dock.done[parcel % BUFFERS]);
        ++berth.parcels;
      }
    }
    u32 bottom = top + FRAGMENT_ROWS;
    epilogue.end_fragment(arguments, {p, tile, warp, top}, bottom % SUBTILE == 0 || bottom >= tile.rows);
  };
  if constexpr (HOISTS) wait(berth.dock.primed, berth.tiles++);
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
}
