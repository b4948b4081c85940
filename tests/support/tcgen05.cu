// ---- tcgen05, emulated on sm_90a ----
//
// This stands in for the Blackwell back end's header of the same name. It follows the PTX manual, version 9.1, to which
// the section numbers refer. Whatever that forbids or leaves undefined is printed, and traps.
//
//   An MMA is only queued when it is issued. The next commit waits a while, multiplies by mma.sync, and then arrives.
//   Its operands must have the same checksum at its issue and at its end.
//   A load gives NaN until its wait.
//   Vector clocks show whether each access to tensor memory is ordered after those before it, however the warps ran.
//   A wait that nothing can end traps too.

namespace emulator {

constexpr u32 LANES = 128, COLUMNS = 512, UNIT = 32;  // of tensor memory, and of its allocation (9.7.16.1)
constexpr u32 M = 128, K = 16;

#define OUT_OF_LINE __device__ __noinline__  // which keeps a kernel quick to compile

// ---- Failures and delays ----

__device__ u32 has_failed;
__device__ volatile u32 last_progress;  // changes as long as any block gets on

DEVICE u32 warp_id() { return threadIdx.x / 32; }

// `reason` is a format for `number`. Only the first thread to fail prints.
OUT_OF_LINE void fail(const char* reason, u64 number) {
  if (atomicExch(&has_failed, 1))
    for (;;) __nanosleep(1000);
  printf("tcgen05: block %u, warp %u: ", blockIdx.x, warp_id()), printf(reason, number), printf("\n");
  __trap();
}
DEVICE void require(bool holds, const char* reason, u64 number = 0) {
  if (!holds) fail(reason, number);
}
DEVICE void require_whole_warp(u64 operands) {
  int is_uniform;
  __match_all_sync(ALL_LANES, operands, &is_uniform);
  require(is_uniform, "the lanes of a warp give different operands");
}

// Polls until `is_over`, unless no block gets on for about `patience` seconds. It counts polls, as the clock runs on
// while another process has the GPU.
template <class Test> DEVICE bool poll(u32 patience, Test is_over) {
  for (u32 polls = 1, seen = last_progress; !is_over(); ++polls) {
    __nanosleep(256);
    if (polls % 1024 == 0 && seen != last_progress) polls = 0, seen = last_progress;
    if (polls >> 21 >= patience) return false;
  }
  last_progress = clock();
  return true;
}

// One time in four, this holds the warp up for as long as a few TMA loads take.
DEVICE void fall_out_of_step() {
  const u32 draw = (clock() + blockIdx.x) * 0x9e3779b1;
  if (draw >> 30 == 0) __nanosleep(draw >> 17);
}

// ---- A block's state ----

// Each warp numbers its loads and its MMAs. A clock says how many of each are known to be complete.
constexpr u32 WARPS = 16, LOADS = 0, MMAS = WARPS;
using Clock = u32[2 * WARPS];

struct Warp {
  u32 loads, completed_loads, mmas, completed_mmas;
  Clock known;     // what it has learnt from barriers, and passes on. Its own loads enter at fence::before_thread_sync
  Clock ordered;   // what its next tcgen05 instruction comes after: `known`, as of fence::after_thread_sync
  u32 has_waited;  // since that fence
};

struct Column {
  u32 last_mma;  // its number times WARPS, plus its warp
  u32 pipeline;  // that MMA's warp, accumulator and shape. MMAs that agree in those run in order (9.7.16.6.2)
  u32 readers;   // a bit for each warp that has loaded the column since

  DEVICE bool is_complete_at(const Clock& clock) const {
    const u32 mma = last_mma;
    return mma / WARPS <= clock[MMAS + mma % WARPS];
  }
};

struct Mma {
  u64 a, b;
  u32 column, instruction, accumulates, checksum;
};

constexpr u32 NAMED_BARRIERS = 16, MBARRIERS = 256, QUEUE = 64;

// All of this starts as zeros.
struct Records {
  u32 allocations[COLUMNS / UNIT];             // the size of each, at its first unit
  u32 allocated, last_size, has_relinquished;  // `allocated` has a bit for each unit
  Warp warps[WARPS];
  Clock barriers[NAMED_BARRIERS + MBARRIERS];
  Column columns[COLUMNS];
};

struct Block {
  volatile u64 owner;
  u64 lock;
  Records records;
  Mma queues[WARPS][QUEUE];
  u32 last_load[WARPS][COLUMNS];
  float cells[LANES][COLUMNS];
};

// Each loaded kernel has a pool of its own, so it is small, and a block waits for its turn in `alloc`. The place is not
// found from %smid, since a block that is pre-empted may resume elsewhere.
constexpr u32 POOL = 32;
__device__ Block pool[POOL];

DEVICE u64 name_of(u32 block) {
  u64 grid;
  asm("mov.u64 %0, %%gridid;" : "=l"(grid));
  return (grid + 1) << 32 | block << 8;
}
DEVICE Block& place() { return pool[blockIdx.x % POOL]; }
DEVICE bool has_place() { return place().owner == name_of(blockIdx.x); }
DEVICE Records& records() { return place().records; }
DEVICE Warp& own() { return records().warps[warp_id()]; }

// A cluster's blocks wait for each other, so they take one lock together. Its low byte counts those that still hold it.
DEVICE u64& cluster_lock() { return pool[(blockIdx.x - __clusterRelativeBlockRank()) % POOL].lock; }

DEVICE void take_place() {
  const u32 blocks = __clusterSizeInBlocks();
  const u64 cluster = name_of(blockIdx.x - __clusterRelativeBlockRank());
  require(POOL % blocks == 0 && blockDim.x <= 32 * WARPS, "a block or a cluster of this size is not emulated");
  griddep_wait();  // or it might hold a place that the kernel before it needs
  const auto is_taken = [&] {
    const u64 held = atomicAdd(&cluster_lock(), 0);
    return held % 256 ? held / 256 == cluster / 256 : atomicCAS(&cluster_lock(), held, cluster | blocks) == held;
  };
  // A launch on another stream may have clusters of another size, and so other locks. 1 is no block's name.
  const auto is_vacant = [] { return atomicCAS(const_cast<u64*>(&place().owner), 0, 1) == 0; };
  if (lane_id() == 0)
    require(poll(2, is_taken) && poll(2, is_vacant), "alloc waits for ever: an earlier block has left tensor memory allocated");
  __syncwarp(), __threadfence();
  for (u32 word = lane_id(); word < sizeof(Records) / 4; word += 32) reinterpret_cast<u32*>(&records())[word] = 0;
  __threadfence(), __syncwarp();
  place().owner = name_of(blockIdx.x);
}

DEVICE void leave_place() {
  __threadfence(), __syncwarp();
  if (lane_id() == 0) place().owner = 0, __threadfence(), atomicAdd(&cluster_lock(), -1ull);
}

// ---- Ordering (9.7.16.6) ----

// The lanes that are here share the work.
DEVICE void merge(Clock& into, const Clock& from) {
  const u32 lanes = __match_any_sync(__activemask(), u64(into) ^ u64(from));
  for (u32 at = __popc(lanes & ((1 << lane_id()) - 1)); at < 2 * WARPS; at += __popc(lanes))
    if (const u32 count = *static_cast<const volatile u32*>(from + at)) atomicMax(into + at, count);
  __threadfence_block(), __syncwarp(lanes);
}

DEVICE u32 number_of(u32 mbarrier) { return NAMED_BARRIERS + mbarrier / sizeof(Barrier) % MBARRIERS; }

OUT_OF_LINE void release(u32 barrier) {
  if (has_place()) merge(records().barriers[barrier], own().known);
}
OUT_OF_LINE void acquire(u32 barrier) {
  if (has_place()) own().has_waited = true, merge(own().known, records().barriers[barrier]);
}

OUT_OF_LINE void wait(u32 address, u32 phase) {
  const u32 lanes = __activemask();
  const auto is_complete = [&] {
    u32 answer;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(answer) : "r"(address), "r"(phase & 1) : "memory");
    return answer;
  };
  // Without a place it is more patient than `alloc`, which knows the reason better.
  require(poll(has_place() ? 1 : 3, is_complete), "it waits for ever on the mbarrier at %#llx", address);
  __syncwarp(lanes);
  acquire(number_of(address));
  fall_out_of_step();
  __syncwarp(lanes);
}

DEVICE void arrive(Barrier& barrier) { release(number_of(smem_address(&barrier))), mbarrier_arrive(barrier); }
DEVICE void arrive_at(u32 rank, Barrier& barrier) {
  if (rank == __clusterRelativeBlockRank()) release(number_of(smem_address(&barrier)));
  mbarrier_arrive_at(rank, barrier);
}
DEVICE void sync(u32 id, u32 threads) { release(id), named_barrier_sync(id, threads), acquire(id), fall_out_of_step(), __syncwarp(); }

OUT_OF_LINE void fence_before_thread_sync() {
  if (has_place()) own().known[LOADS + warp_id()] = own().completed_loads;
  __syncwarp();
}
OUT_OF_LINE void fence_after_thread_sync() {
  if (has_place()) own().has_waited = false, merge(own().ordered, own().known);
  __syncwarp();
}

// ---- Allocation (9.7.16.7) ----

DEVICE u32 units(u32 column, u32 count) { return (1 << ceil_div(column + count, UNIT)) - (1 << column / UNIT); }

DEVICE void require_allocated(u32 column, u32 count) {
  const bool is_allocated = has_place() && column + count <= COLUMNS && (units(column, count) & ~records().allocated) == 0;
  require(is_allocated, "the columns from %llu on are not all allocated", column);
}

// It hands out the last free columns, so that an address is 0 only if it must be, and fills them with NaN.
OUT_OF_LINE void alloc(u32 address_to, u32 count) {
  require_whole_warp(u64(address_to) << 32 | count);
  require(count >= UNIT && count <= COLUMNS && __popc(count) == 1, "alloc of %llu columns: not a power of 2 from 32 to 512", count);
  if (!has_place()) take_place();
  Records& r = records();
  require(!r.has_relinquished, "alloc after relinquish_alloc_permit");
  require(!r.last_size || count <= r.last_size, "alloc of %llu columns, which is more than the one before", count);
  u32 column = COLUMNS - count;
  for (; r.allocated & units(column, count); column -= count) require(column, "alloc of %llu columns, which are not free", count);
  const u32 allocated = r.allocated | units(column, count);
  __syncwarp();
  r.allocated = allocated, r.allocations[column / UNIT] = r.last_size = count;
  for (u32 lane = 0; lane < LANES; ++lane)
    for (u32 at = column + lane_id(); at < column + count; at += 32) place().cells[lane][at] = NOT_A_NUMBER;
  __threadfence(), __syncwarp();
  st_shared(address_to, column);
}

OUT_OF_LINE void relinquish_alloc_permit() {
  __syncwarp();
  if (has_place()) records().has_relinquished = true;
}

// Forgets the loads of a column that is about to change. Each must be in `clock`, or be a complete load of this warp's.
DEVICE void retire_loads(u32 column, const Clock& clock, const char* reason) {
  for (u32 readers = atomicExch(&records().columns[column].readers, 0); readers; readers &= readers - 1) {
    const u32 reader = __ffs(readers) - 1;
    require(place().last_load[reader][column] <= (reader == warp_id() ? own().completed_loads : clock[LOADS + reader]), reason, reader);
  }
}

OUT_OF_LINE void dealloc(u32 address, u32 count) {
  require_whole_warp(u64(address) << 32 | count);
  Records& r = records();
  require(has_place() && address < COLUMNS && address % UNIT == 0 && r.allocations[address / UNIT] == count && count,
          "dealloc of %#llx, which is no allocation of that size", address);
  for (u32 column = address + lane_id(); column < address + count; column += 32) {
    require(r.columns[column].is_complete_at(own().known), "dealloc is not ordered after an MMA on column %llu", column);
    retire_loads(column, own().known, "dealloc is not ordered after a load by warp %llu");
  }
  const u32 allocated = r.allocated & ~units(address, count);
  __syncwarp();
  r.allocated = allocated, r.allocations[address / UNIT] = 0;
  if (!allocated) leave_place();
  __syncwarp();
}

// ---- Descriptors (9.7.16.4) ----

DEVICE u32 field(u64 descriptor, u32 first, u32 last) { return descriptor >> first & ((1 << (last - first + 1)) - 1); }

// Table 42, for .kind::f16.
struct Instruction {
  u32 bits;

  DEVICE bool is_bf16() const { return field(bits, 7, 9) == 1; }
  DEVICE bool transposes_a() const { return field(bits, 15, 15); }
  DEVICE bool transposes_b() const { return field(bits, 16, 16); }
  DEVICE u32 n() const { return field(bits, 17, 22) << 3; }
  DEVICE u32 m() const { return field(bits, 24, 28) << 4; }

  DEVICE void check() const {
    require(!(bits & (1 << 6 | 1 << 23 | 1 << 29)), "the instruction descriptor %#llx has a reserved bit", bits);
    require(!field(bits, 0, 3) && !field(bits, 30, 31), "the instruction descriptor %#llx is for .sp, .ws or integers", bits);
    require(field(bits, 4, 5) <= 1 && field(bits, 7, 9) <= 1 && field(bits, 10, 12) <= 1,
            "the instruction descriptor %#llx has a type that .kind::f16 lacks", bits);
    require((m() == 64 || m() == 128) && n() >= 8 && n() <= 256, "the instruction descriptor %#llx has an illegal shape", bits);
    require(m() == M && field(bits, 4, 5) == 1 && field(bits, 7, 9) == field(bits, 10, 12) && !field(bits, 13, 14),
            "the instruction descriptor %#llx has M = 64, f16 sums, mixed types or a negation, which are not emulated", bits);
  }
};

extern __shared__ char all_shared[];

// Table 40: an operand in shared memory. Its layouts are made of 8 x 8 matrices whose rows are 16 bytes, as ldmatrix's are.
struct Matrix {
  u64 bits;
  bool is_mn_major;

  DEVICE u32 start() const { return field(bits, 0, 13) << 4; }
  DEVICE u32 leading_offset() const { return field(bits, 16, 29) << 4; }
  DEVICE u32 stride_offset() const { return field(bits, 32, 45) << 4; }
  DEVICE u32 mode() const { return field(bits, 61, 63); }
  DEVICE u32 swizzle_bytes() const { return mode() ? 256 >> mode() / 2 : 16; }

  DEVICE void check() const {
    require(!field(bits, 14, 15) && !field(bits, 30, 31) && field(bits, 46, 48) == 1 && !field(bits, 53, 60),
            "the matrix descriptor %#llx has a wrong reserved or fixed bit", bits);
    require(mode() % 2 == 0, "the matrix descriptor %#llx has a swizzle that 16-bit operands lack", bits);
    require(!field(bits, 49, 52), "the matrix descriptor %#llx has a base offset or an absolute address, which are not emulated", bits);
    require(!mode() || start() % (8 * swizzle_bytes()) + (is_mn_major ? 16 : 2 * K) <= swizzle_bytes(),
            "the matrix descriptor %#llx does not start in the first row of its swizzle's pattern", bits);
  }

  // Row `row` of the 8 x 8 matrix at (`mn`, `k`), by the canonical layouts of 9.7.16.3.3.
  DEVICE u32 address(u32 mn, u32 k, u32 row) const {
    const u32 width = swizzle_bytes();
    const u32 offset = !mode()       ? mn / 8 * stride_offset() + k / 8 * leading_offset()
                       : is_mn_major ? (2 * mn & (width - 1)) + (2 * mn >> __ffs(width) - 1) * leading_offset() + k / 8 * stride_offset()
                                     : mn / 8 * stride_offset() + 2 * k;
    const u32 plain = start() + offset + row * width;
    // In a cluster, the bits above a descriptor's 18 say which block an address is in.
    return (smem_address(all_shared) & ~0x3ffff) + (plain ^ (plain >> 3 & (width - 16)));
  }

  DEVICE void load(u32 mn, u32 k, u32 (&words)[4]) const {
    if (is_mn_major) ldmatrix_trans(address(mn, k, lane_id() % 8), words);
    else ldmatrix(address(mn, k, lane_id() % 8), words);
  }
};

OUT_OF_LINE u32 checksum(Matrix matrix, u32 extent) {
  u32 sum = 0, shared_bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
  for (u32 chunk = lane_id(); chunk < extent * K / 8; chunk += 32) {
    const u32 address = matrix.address(chunk / 16 * 8, chunk & 8, chunk % 8);
    require(address - smem_address(all_shared) < shared_bytes, "the matrix descriptor %#llx reaches outside shared memory", matrix.bits);
    float words[4];
    ld_shared_v4(address, words);
    for (const float word : words) sum = (__funnelshift_l(sum, sum, 13) ^ __float_as_uint(word)) * 0x9e3779b1 + chunk;
  }
  return __reduce_add_sync(ALL_LANES, sum);
}

DEVICE u32 checksum(u64 a, u64 b, Instruction instruction) {
  return checksum({a, instruction.transposes_a()}, M) * 31 + checksum({b, instruction.transposes_b()}, instruction.n());
}

// ---- MMAs and commits (9.7.16.10, 9.7.16.12) ----

#define MMA_SYNC(type) \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
DEVICE void mma_sync(bool is_bf16, float (&d)[4], const u32 (&a)[4], const u32 (&b)[4]) {
  if (is_bf16) MMA_SYNC("bf16");
  else MMA_SYNC("f16");
}

// Element `index` of this thread's share of mma.sync's 16 x 8 result. In layout D, row m of the result is lane m.
DEVICE float& result(u32 m, u32 column, u32 index) {
  return place().cells[m + lane_id() / 4 + index / 2 * 8][column + lane_id() % 4 * 2 + index % 2];
}

OUT_OF_LINE void complete_oldest() {
  constexpr u32 AT_ONCE = 4;  // tiles of 16 rows, whose loads overlap
  const u32 number = own().completed_mmas;
  const Mma mma = place().queues[warp_id()][number % QUEUE];
  const Instruction instruction{mma.instruction};
  const Matrix a{mma.a, instruction.transposes_a()}, b{mma.b, instruction.transposes_b()};
#pragma unroll 1
  for (u32 m = 0; m < M; m += 16 * AT_ONCE) {
    u32 of_a[AT_ONCE][4], of_b[4];
#pragma unroll
    for (u32 tile = 0; tile < AT_ONCE; ++tile) a.load(m + 16 * tile + (lane_id() & 8), lane_id() / 16 * 8, of_a[tile]);
#pragma unroll 1
    for (u32 n = 0; n < instruction.n(); n += 8) {
      float d[AT_ONCE][4];
#pragma unroll
      for (u32 i = 0; i < 4 * AT_ONCE; ++i) d[i / 4][i % 4] = mma.accumulates ? result(m + i / 4 * 16, mma.column + n, i % 4) : 0;
      b.load(n, lane_id() & 8, of_b);
#pragma unroll
      for (u32 tile = 0; tile < AT_ONCE; ++tile) mma_sync(instruction.is_bf16(), d[tile], of_a[tile], of_b);
#pragma unroll
      for (u32 i = 0; i < 4 * AT_ONCE; ++i) result(m + i / 4 * 16, mma.column + n, i % 4) = d[i / 4][i % 4];
    }
  }
  require(checksum(mma.a, mma.b, instruction) == mma.checksum,
          "the operands of MMA %llu changed while it ran: their stage was not full yet, or was released early", number);
  own().completed_mmas = number + 1;
  __syncwarp();
}

OUT_OF_LINE void mma(u32 accumulator, u64 a, u64 b, u32 descriptor, bool accumulates) {
  require_whole_warp(a ^ b << 1 ^ u64(accumulator) << 32 ^ descriptor ^ accumulates);
  const Instruction instruction{descriptor};
  instruction.check(), Matrix{a, instruction.transposes_a()}.check(), Matrix{b, instruction.transposes_b()}.check();
  const u32 sum = checksum(a, b, instruction);
  require(accumulator >> 16 == 0, "the accumulator %#llx does not start at lane 0", accumulator);
  require_allocated(accumulator, instruction.n());

  const u32 number = own().mmas, pipeline = warp_id() << 24 | accumulator << 12 | instruction.n();
  require(!own().has_waited, "an MMA follows a wait without fence::after_thread_sync");
  for (u32 at = accumulator + lane_id(); at < accumulator + instruction.n(); at += 32) {
    Column& column = records().columns[at];
    require(column.pipeline == pipeline || column.is_complete_at(own().ordered),
            "an MMA is not ordered after one of another warp, accumulator or shape on column %llu", at);
    column.last_mma = (number + 1) * WARPS + warp_id(), column.pipeline = pipeline;
    retire_loads(at, own().ordered, "an MMA is not ordered after a load by warp %llu: it takes wait::ld, both fences and a barrier");
  }
  __syncwarp();
  if (number - own().completed_mmas == QUEUE) complete_oldest();
  place().queues[warp_id()][number % QUEUE] = {a, b, accumulator, descriptor, accumulates, sum};
  own().mmas = number + 1;
  __syncwarp();
}

// It tracks only its own warp's MMAs, and is a fence::before_thread_sync too (9.7.16.6.4.2).
OUT_OF_LINE void commit(u32 barrier, u32 ranks) {
  require_whole_warp(u64(barrier) << 32 | ranks);
  require(ranks && ranks >> __clusterSizeInBlocks() == 0, "a commit to the ranks %#llx, which are not the cluster's", ranks);
  __nanosleep(4000), __syncwarp();
  if (has_place()) {
    while (own().completed_mmas < own().mmas) complete_oldest();
    fence_before_thread_sync();
    if (ranks >> __clusterRelativeBlockRank() & 1) {
      atomicMax(&records().barriers[number_of(barrier)][MMAS + warp_id()], own().completed_mmas);
      release(number_of(barrier));
    }
  }
  __threadfence_block(), __syncwarp();
  if (ranks >> lane_id() & 1)
    asm volatile("{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1; mbarrier.arrive.release.cluster.shared::cluster.b64 _, [to]; }"
                 ::"r"(barrier), "r"(lane_id()) : "memory");
  __syncwarp();
}

// ---- Loads (9.7.16.8), of the shape .16x256b.x2 ----

constexpr u32 LOAD_LANES = 16, LOAD_COLUMNS = 16;

// Until its wait, each register of a load holds a NaN with these high bits, and the load's first cell in the low ones.
constexpr u32 IN_FLIGHT = 0x7fe5;

OUT_OF_LINE float begin_load(u32 address) {
  require_whole_warp(address);
  const u32 lane = address >> 16, first = address & 0xffff;
  require(lane / 32 == warp_id() % 4, "a load from lane %llu, which is another warp's", lane);
  require(lane % LOAD_LANES == 0, "a load from lane %llu, which is no multiple of 16", lane);
  require_allocated(first, LOAD_COLUMNS);
  const u32 number = own().loads + 1, at = first + lane_id() % LOAD_COLUMNS;
  place().last_load[warp_id()][at] = number;
  __threadfence_block(), atomicOr(&records().columns[at].readers, 1 << warp_id()), __threadfence_block();
  require(records().columns[at].is_complete_at(own().ordered),
          "a load is not ordered after an MMA on column %llu: it takes a commit, a wait and fence::after_thread_sync", at);
  __syncwarp();
  own().loads = number;
  __syncwarp();
  return __uint_as_float(IN_FLIGHT << 16 | (lane * COLUMNS + first));
}

// Figure 186: a thread has two neighbouring columns in each of two lanes that are 8 apart. The repeat is 8 columns on.
DEVICE void finish_load(float (&to)[8]) {
  const u32 bits = __float_as_uint(to[0]);
  if (bits >> 16 != IN_FLIGHT) return;
  const float* first = &place().cells[0][0] + (bits & 0xffff) + lane_id() / 4 * COLUMNS + lane_id() % 4 * 2;
#pragma unroll
  for (u32 r = 0; r < 8; ++r) to[r] = first[r / 2 % 2 * 8 * COLUMNS + r / 4 * 8 + r % 2];
}

OUT_OF_LINE void complete_loads() {
  __threadfence_block(), __syncwarp();
  if (has_place()) own().completed_loads = own().loads;
  __syncwarp();
}

// Calls and printf need more registers than the kernel leaves some of its warps.
template <u32 REGISTERS> DEVICE void keep_registers() {}

}  // namespace emulator

// ---- The header's functions ----

DEVICE void tcgen05_alloc(u32 slot, u32 columns) { emulator::alloc(slot, columns); }
DEVICE void tcgen05_relinquish_alloc_permit() { emulator::relinquish_alloc_permit(); }
DEVICE void tcgen05_dealloc(u32 address, u32 columns) { emulator::dealloc(address, columns); }

DEVICE void tcgen05_mma_f16(u32 d, u64 a, u64 b, u32 instruction, bool accumulate) { emulator::mma(d, a, b, instruction, accumulate); }
DEVICE void tcgen05_commit(u32 barrier) { emulator::commit(barrier, 1 << __clusterRelativeBlockRank()); }
DEVICE void tcgen05_commit_multicast(u32 barrier, u16 ranks) { emulator::commit(barrier, ranks); }

DEVICE void tcgen05_ld_16x256b_x2(u32 address, float (&to)[8]) {
  const float in_flight = emulator::begin_load(address);
#pragma unroll
  for (float& value : to) value = in_flight;
}
DEVICE void tcgen05_wait_ld(float (&a)[8], float (&b)[8]) { emulator::finish_load(a), emulator::finish_load(b), emulator::complete_loads(); }

DEVICE void tcgen05_fence_before_thread_sync() { emulator::fence_before_thread_sync(); }
DEVICE void tcgen05_fence_after_thread_sync() { emulator::fence_after_thread_sync(); }

// ---- What the rest of the kernel synchronises with. Only these order its accesses to tensor memory ----

#define mbarrier_wait(barrier, phase) emulator::wait(smem_address(&(barrier)), phase)
#define mbarrier_arrive emulator::arrive
#define mbarrier_arrive_at emulator::arrive_at
#define named_barrier_sync emulator::sync
#define __syncthreads() emulator::sync(0, blockDim.x)
#define setmaxnreg_inc emulator::keep_registers
#define setmaxnreg_dec emulator::keep_registers
