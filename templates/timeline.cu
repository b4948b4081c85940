// ---- The timeline ----

enum Mark { BEGAN, MULTIPLIED, FINISHED };

{{#if (eq traced true)}}
// The timer is the whole card's, and the clock one multiprocessor's.
struct Moment { u64 nanoseconds, cycles; };
DEVICE Moment now() {
  Moment moment;
  asm volatile("mov.u64 %0, %%globaltimer; mov.u64 %1, %%clock64;" : "=l"(moment.nanoseconds), "=l"(moment.cycles)::"memory");
  return moment;
}

// One warpgroup's work on one tile.
struct Lap { Tile tile; u32 depth, multiprocessor, block, warpgroup; Moment marks[3]; };
struct Log { Moment start; u32 count, room; Lap laps[1]; };

struct Stopwatch {
  u32 lap = ~0u;  // in all threads but a warpgroup's first

  static DEVICE void start(const Arguments& arguments) {
    if (blockIdx.x == 0 && threadIdx.x == 0) arguments.log->start = now();
  }
  DEVICE Stopwatch(const Arguments& arguments, const Tile& tile, u32 depth) {
    u32 multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    if (threadIdx.x % 128 == 0) lap = atomicAdd(&arguments.log->count, 1);
    if (lap < arguments.log->room) arguments.log->laps[lap] = {tile, depth, multiprocessor, blockIdx.x, threadIdx.x / 128};
    else lap = ~0u;
  }
  DEVICE void mark(const Arguments& arguments, Mark which) const {
    if (lap != ~0u) arguments.log->laps[lap].marks[which] = now();
    __syncwarp();
  }
};
{{else}}
struct Stopwatch {  // only a traced kernel has a real one
  static DEVICE void start(const Arguments&) {}
  DEVICE Stopwatch(const Arguments&, const Tile&, u32) {}
  DEVICE void mark(const Arguments&, Mark) const {}
};
{{/if}}
