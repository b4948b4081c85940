// ---- The dock: where a consumer warpgroup and its ferry warp hand buffers to each other ----
//
// The ferry brings a parcel's inputs and ships its outputs, so consumers never wait for global memory, nor for each other.

constexpr u32 FETCHED_BYTES = {{fetched_bytes}};  // of one unit
// The fence before a store waits for all of the warp's own stores. Where no product hides that, the ferry has it.
constexpr bool FERRY_FENCES = {{is_exposed}};

struct Dock {
  Barrier ready[BUFFERS], done[BUFFERS];  // for the consumer, and for the ferry
  Barrier primed;                         // `hoisted` is filled
  Hoisted hoisted;

  DEVICE void open() {
    for (u32 buffer = 0; buffer < BUFFERS; ++buffer) init(ready[buffer], 1), init(done[buffer], 4);
    init(primed, 32);
  }
};

// A parcel's buffer, and how often that has been used before.
struct Turn {
  u32 buffer = 0, round = 0;
  DEVICE void advance() {
    if (++buffer == BUFFERS) buffer = 0, ++round;
  }
};

// One side's place at a dock. Both sides count parcels and tiles from the kernel's start.
struct Berth {
  Dock& dock;
  Staging& staging;
  Turn turn;
  u32 tiles = 0;

  // The consumer's side.
  DEVICE const Hoisted& hoisted() const { return dock.hoisted; }
  DEVICE u32 buffer() const { return turn.buffer; }
  DEVICE void open_tile() {
    if constexpr (HOISTS) wait(dock.primed, tiles++);
  }
  DEVICE void open_parcel() { wait(dock.ready[turn.buffer], turn.round); }
  DEVICE void close_parcel() {
    if (!FERRY_FENCES) show_to_copy_engine();
    __syncwarp();
    if (lane_id() == 0) arrive(dock.done[turn.buffer]);
    turn.advance();
  }

  // The ferry's side: all of its work for one tile.
  DEVICE void carry(const Arguments& arguments, const Problem& p, const Tile& tile) {
    const u32 count = parcels_of(tile);
    auto offer = [&](u32 index, u32 buffer) {
      arrive_expecting(dock.ready[buffer], PARCEL * FETCHED_BYTES);
      for_units(p, tile, index, [&](u32 unit, Spot spot) { Epilogue::fetch(arguments, buffer_of(staging, buffer, unit), spot, dock.ready[buffer]); });
    };
    Turn ahead = turn;
#pragma unroll 1
    for (u32 index = 0; index < min(count, BUFFERS); ++index, ahead.advance())
      if (elect()) offer(index, ahead.buffer);
    if constexpr (HOISTS) hoist(arguments, p, tile, dock.hoisted), arrive(dock.primed);
#pragma unroll 1
    for (u32 index = 0; index < count; ++index, turn.advance()) {
      wait(dock.done[turn.buffer], turn.round);
      __syncwarp();  // no lane may still be waiting for this round when the buffer's next one begins
      if (elect()) {
        if (FERRY_FENCES) show_to_copy_engine();
        for_units(p, tile, index, [&](u32 unit, Spot spot) { Epilogue::ship(arguments, buffer_of(staging, turn.buffer, unit), spot); });
        commit_stores(), wait_for_stores();
        if (index + BUFFERS < count) offer(index + BUFFERS, turn.buffer);
      }
    }
  }
};
