// ---- The berth: a warpgroup moves its own parcels, for one tile ----
//
// A thread ships and refills the same 16 bytes of each part, so one barrier a parcel is enough: after it, the
// parcel's outputs are written and the next one's inputs have come.

constexpr u32 FETCHED_BYTES = {{fetched_bytes}};  // of a unit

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
    if (!FETCHED_BYTES) return;
    Barrier none;
    if (index < parcels_of(tile))
      for_units(p, tile, index, [&](u32 unit, Spot spot) { Epilogue::fetch(arguments, buffer_of(staging, index % BUFFERS, unit), spot, none); });
    commit_copies();
  }
  template <int PENDING> DEVICE void sync() {
    if (FETCHED_BYTES) wait_for_copies<PENDING>();
    __syncthreads();
  }
  DEVICE void open_tile() {
#pragma unroll 1
    for (u32 index = 0; index < BUFFERS; ++index) fetch(index);
    sync<BUFFERS - 1>();
  }
  DEVICE void open_parcel() {}
  DEVICE void close_parcel() {
    sync<BUFFERS - 2>();
    for_units(p, tile, parcels, [&](u32 unit, Spot spot) { Epilogue::ship(arguments, buffer_of(staging, buffer(), unit), spot); });
    fetch(parcels++ + BUFFERS);
  }
};
