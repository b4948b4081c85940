// ---- sm_80 and newer: asynchronous copies, 16 bytes a thread ----

// A tensor whose innermost axis is contiguous. Strides count bytes.
struct TensorMap {
{{fields.TensorMap}}

  // Of the 16 bytes that start with a line's element `at`, how many exist.
  DEVICE u32 bytes_from(u32 at) const { return min(min(width - at, 8) * size, 16); }
};

// The offset of a 16-byte *chunk* in a box that is 128 bytes wide, with the same swizzle as TMA's.
DEVICE u32 swizzled(u32 line, u32 chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

// Hides from the compiler how a value was made, so that a register holds the value and not its terms.
template <class T> DEVICE T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
  return value;
}

// Copies all 16, or writes `zeros` and reads nothing.
DEVICE void cp_async_if(bool wanted, u32 to, const char* from, bool zeros) {
  asm volatile("{ .reg .pred p, q; setp.ne.b32 p, %2, 0; setp.ne.b32 q, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, q; }"
               ::"r"(to), "l"(from), "r"(u32(wanted)), "r"(u32(zeros)) : "memory");
}

// A warpgroup moves one box of 16 lines. It reads zeros and drops writes from row `end` on.
struct Coordinates { u32 col, plane, row, end; };
struct Barrier {};  // copies are awaited by count
DEVICE Coordinates clipped(u32 col, u32 plane, u32 row, u32 end) { return {col, plane, row, end}; }

// A thread's 16 bytes of that box.
struct Chunk {
  char* global;
  u32 offset, col;  // in the box, and in the tensor
  bool exists;

  // The thread's number is made to depend on the tile. Addresses made from it then cannot be computed ahead, so they take
  // no registers during the mainloop.
  DEVICE Chunk(const TensorMap& map, Coordinates at) {
    u32 thread;
    asm("mov.u32 %0, %%tid.x;" : "=r"(thread) : "r"(at.end));
    const u32 line = thread % 128 / 8, chunk = thread % 8, row = at.row + line;
    offset = swizzled(line, chunk), col = at.col + chunk * (map.size == 2 ? 8 : 4), exists = row < at.end && col < map.width;
    global = map.data + at.plane * map.plane + row * map.line + u64(col) * map.size;
  }
};

DEVICE void load_box(u32 to, const TensorMap& map, Coordinates at, Barrier&) {
  const Chunk own(map, at);
  cp_async(to + own.offset, own.exists ? own.global : map.data, own.exists ? map.bytes_from(own.col) : 0);
}
// An output's lines are padded to whole chunks.
DEVICE void store_box(u32 from, const TensorMap& map, Coordinates at) {
  const Chunk own(map, at);
  uint4 chunk;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w) : "r"(from + own.offset) : "memory");
  if (own.exists) *reinterpret_cast<uint4*>(own.global) = chunk;
}

// Transposes an 8 x 8 matrix of which each lane holds a word.
DEVICE u32 movmatrix_trans(u32 word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}
