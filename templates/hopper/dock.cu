// ---- The dock: where a consumer warpgroup and its ferry warp hand buffers to each other ----
//
// The ferry brings a parcel's inputs and ships its outputs, so consumers never wait for global memory, nor for each other.

constexpr u32 FETCHED_BYTES = {{fetched_bytes}};  // of one unit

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

  // The consumer's side.
  DEVICE const Hoisted& hoisted() const { return dock.hoisted; }
  DEVICE void open_tile() {
    if constexpr (HOISTS) wait(dock.primed, tiles++);
  }
  DEVICE void open_parcel() { wait(dock.ready[parcels % BUFFERS], parcels / BUFFERS); }
  DEVICE void close_parcel() {
    show_to_copy_engine(), __syncwarp();
    if (lane_id() == 0) arrive(dock.done[parcels % BUFFERS]);
  }

  // The ferry's side: all of its work for one tile.
  DEVICE void carry(const Arguments& arguments, const Problem& p, const Tile& tile) {
    const u32 count = parcels_of(tile);
    auto offer = [&](u32 index) {
      Barrier& ready = dock.ready[(parcels + index) % BUFFERS];
      arrive_expecting(ready, PARCEL * FETCHED_BYTES);
      for_units(p, tile, index, [&](u32 unit, Spot spot) { Epilogue::fetch(arguments, buffer_of(staging, parcels + index, unit), spot, ready); });
    };
#pragma unroll 1
    for (u32 index = 0; index < min(count, BUFFERS); ++index)
      if (elect()) offer(index);
    if constexpr (HOISTS) hoist(arguments, p, tile, dock.hoisted), arrive(dock.primed);
#pragma unroll 1
    for (u32 index = 0; index < count; ++index) {
      const u32 parcel = parcels + index;
      wait(dock.done[parcel % BUFFERS], parcel / BUFFERS);
      __syncwarp();  // no lane may still be waiting for this round when the buffer's next one begins
      if (elect()) {
        for_units(p, tile, index, [&](u32 unit, Spot spot) { Epilogue::ship(arguments, buffer_of(staging, parcel, unit), spot); });
        commit_stores(), wait_for_stores();
        if (index + BUFFERS < count) offer(index + BUFFERS);
      }
    }
    parcels += count;
  }
};
