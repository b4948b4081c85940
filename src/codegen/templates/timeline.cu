// ---- The timeline: a traced kernel records when each tile ran ----

enum Mark { BEGAN, MULTIPLIED, FINISHED };

{{#if (eq traced true)}}
// Nanoseconds come from the card's global timer, and cycles from one multiprocessor's clock.
struct Timestamp { u64 nanoseconds, cycles; };
DEVICE Timestamp now() {
  Timestamp time;
  asm volatile("mov.u64 %0, %%globaltimer; mov.u64 %1, %%clock64;" : "=l"(time.nanoseconds), "=l"(time.cycles)::"memory");
  return time;
}

// One warpgroup's work on one tile.
struct Span { Tile tile; u32 k, multiprocessor, block, warpgroup; Timestamp marks[3]; };
struct Log { Timestamp start; u32 count, capacity; Span spans[1]; };

struct TileTimer {
  u32 span = ~0u;  // stays so in all threads but a warpgroup's first

  static DEVICE void start(const Arguments& arguments) {
    if (blockIdx.x == 0 && threadIdx.x == 0) arguments.log->start = now();
  }
  DEVICE TileTimer(const Arguments& arguments, const Tile& tile, u32 k) {
    u32 multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    if (threadIdx.x % 128 == 0) span = atomicAdd(&arguments.log->count, 1);
    if (span < arguments.log->capacity) arguments.log->spans[span] = {tile, k, multiprocessor, blockIdx.x, threadIdx.x / 128};
    else span = ~0u;
  }
  DEVICE void mark(const Arguments& arguments, Mark which) const {
    if (span != ~0u) arguments.log->spans[span].marks[which] = now();
    __syncwarp();
  }
};
{{else}}
struct TileTimer {  // only a traced kernel has a real one
  static DEVICE void start(const Arguments&) {}
  DEVICE TileTimer(const Arguments&, const Tile&, u32) {}
  DEVICE void mark(const Arguments&, Mark) const {}
};
{{/if}}
