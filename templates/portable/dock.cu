// ---- The berth: a warpgroup moves its own parcels, for one tile ----
//
// A thread ships and refills the same 16 bytes of each part, so only the arithmetic in between needs barriers.

struct Berth {
  const Arguments& arguments;
  const Problem& p;
  const Tile& tile;
  const Hoisted& tables;
  Staging& staging;
  u32 parcels = 0;

  DEVICE const Hoisted& hoisted() const { return tables; }
  DEVICE u32 buffer() const { return parcels % BUFFERS; }
  DEVICE void fetch(u32 index) {
    Barrier none;
    if (index < parcels_of(tile))
      for_units(p, tile, index, [&](u32 unit, Spot spot) { Epilogue::fetch(arguments, buffer_of(staging, index % BUFFERS, unit), spot, none); });
    commit_copies();
  }
  DEVICE void open_tile() {
#pragma unroll 1
    for (u32 index = 0; index < BUFFERS; ++index) fetch(index);
  }
  DEVICE void open_parcel() { wait_for_copies<BUFFERS - 1>(), __syncthreads(); }
  DEVICE void close_parcel() {
    __syncthreads();
    for_units(p, tile, parcels, [&](u32 unit, Spot spot) { Epilogue::ship(arguments, buffer_of(staging, buffer(), unit), spot); });
    fetch(parcels++ + BUFFERS);
  }
};
