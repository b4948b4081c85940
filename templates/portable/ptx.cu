// ---- sm_80 and newer: asynchronous copies, 16 bytes a thread ----

// A tensor whose innermost axis is contiguous. Strides count bytes.
struct TensorMap {
  char* data;
  u64 line, plane, group;
  u32 width, size;  // elements in a line, and bytes in an element

  // Of the 16 bytes from element `at` of a line on, how many exist.
  DEVICE u32 bytes_from(u32 at) const { return min((max(width, at) - at) * u64(size), u64(16)); }
};

// A thread's 16 bytes of a box that is 128 bytes wide. They are swizzled as Hopper's copy engine does it.
DEVICE u32 swizzled(u32 line, u32 chunk) { return line * 128 + (chunk ^ line % 8) * 16; }
DEVICE u32 own_line() { return threadIdx.x % 128 / 8; }
DEVICE u32 own_chunk() { return threadIdx.x % 8; }

// Copies `bytes` bytes, and fills the rest of the 16 with zeros.
DEVICE void copy_async(u32 to, const char* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void copy_async_if(bool wanted, u32 to, const char* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// A warpgroup moves one box of 16 lines. It reads zeros and drops writes from row `end` on.
struct Coordinates { u32 col, plane, row, end; };
struct Barrier {};  // copies are awaited by count
DEVICE Coordinates clipped(u32 col, u32 plane, u32 row, u32 end) { return {col, plane, row, end}; }

// A thread's 16 bytes of that box.
struct Chunk {
  char* global;
  u32 offset, bytes;  // in the box, and how many exist

  // The thread's number is read afresh. Addresses made from it then stay out of the registers until they are needed.
  DEVICE Chunk(const TensorMap& map, Coordinates at) {
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    const u32 line = thread % 128 / 8, chunk = thread % 8, row = at.row + line, col = at.col + chunk * (map.size == 2 ? 8 : 4);
    global = map.data + at.plane * map.plane + row * map.line + u64(col) * map.size;
    offset = swizzled(line, chunk), bytes = row < at.end ? map.bytes_from(col) : 0;
  }
};

DEVICE void copy_to_shared(u32 to, const TensorMap& map, Coordinates at, Barrier&) {
  const Chunk own(map, at);
  copy_async(to + own.offset, own.bytes ? own.global : map.data, own.bytes);
}
// An output's lines are padded to whole chunks.
DEVICE void copy_to_global(u32 from, const TensorMap& map, Coordinates at) {
  const Chunk own(map, at);
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w) : "r"(from + own.offset) : "memory");
  if (own.bytes) *reinterpret_cast<uint4*>(own.global) = chunk;
}

// What Hopper's stmatrix does: each lane names one row of one of four 8 x 8 matrices.
DEVICE void store_transposed(u32 to, const u32 (&words)[4]) {
  __syncwarp();  // other lanes have read the inputs that lay here
#pragma unroll
  for (u32 matrix = 0; matrix < 4; ++matrix) {
    u32 word;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(word) : "r"(words[matrix]));
    store_word(__shfl_sync(ALL_LANES, to, 8 * matrix + lane_id() / 4) + lane_id() % 4 * 4, word);
  }
}
