// ---- Streams: tensors as large as the product, which pass through shared memory a unit at a time ----

constexpr u32 PART_BYTES = FRAGMENT_ROWS * 128;  // a *part* is copied as one box: 16 swizzled rows of 128 bytes

// All the memory of an output, for clearing the rows that belong to no group.
struct Plane { char* data; u64 pitch; };

DEVICE void clear_rows(const Plane& plane, u32 from, u32 to, u64 thread, u64 threads) {
#pragma unroll 1
  for (u64 at = from * plane.pitch + thread * 16; at < to * plane.pitch; at += threads * 16)
    *reinterpret_cast<uint4*>(plane.data + at) = {};
}

DEVICE void load_transposed(u32 from, u32 (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}

// Where a unit lies. Its rows stop at `end`. A weight gradient has a `matrix` for each group.
struct Spot { u32 matrix, col, row, end; };

// The stream's parts start OFFSET bytes into a unit's buffer.
template <class T, u32 HALVES, u32 OFFSET>
struct Stream {
  using Values = float[HALVES][8];
  static constexpr u32 PARTS = HALVES * sizeof(T) / 2, PART_COLS = 128 / sizeof(T);
  static constexpr bool INTERLEAVED = HALVES == 2 && INTERLEAVE != 0;

  static DEVICE Coordinates coordinates(u32 part, Spot at) {
    if (INTERLEAVED) return clipped(2 * at.col + part * PART_COLS, 0, at.row, at.end);
    return clipped(at.col + part * PART_COLS % UNIT_COLS, at.matrix + part * PART_COLS / UNIT_COLS, at.row, at.end);
  }
  static DEVICE void fetch(const TensorMap& map, u32 buffer, Spot spot, Barrier& barrier) {
#pragma unroll
    for (u32 part = 0; part < PARTS; ++part)
      copy_to_shared(buffer + OFFSET + part * PART_BYTES, map, coordinates(part, spot), barrier);
  }
  static DEVICE void ship(const TensorMap& map, u32 buffer, Spot spot) {
#pragma unroll
    for (u32 part = 0; part < PARTS; ++part)
      copy_to_global(buffer + OFFSET + part * PART_BYTES, map, coordinates(part, spot));
  }

  static DEVICE u32 offset(u32 row, u32 col, u32 half) {
    u32 byte = sizeof(T) * (HALVES == 1 ? col : position(UNIT_COLS, col, half));
    return OFFSET + byte / 128 * PART_BYTES + row * 128 + (byte % 128 ^ row % 8 * 16);
  }
  static DEVICE u32 element(const Site& site, int i, u32 half) { return offset(site.unit_row(i), site.unit_col(i), half); }
  // Each lane names one row of one of the warp's four 8 x 8 matrices.
  static DEVICE u32 matrix_row(const Site& site, u32 half) {
    return offset(lane_id() / 16 * 8 + lane_id() % 8, site.octet(lane_id() / 8 % 2) * 8, half);
  }

  // Three ways in and out: floats one by one, a 16-bit pair as one word, and otherwise as transposed matrices.
  static DEVICE void read(const Site& site, u32 buffer, Values& values) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8 * HALVES; ++i) values[i / 8][i % 8] = __uint_as_float(load_word(buffer + element(site, i % 8, i / 8)));
    } else if constexpr (INTERLEAVED && INTERLEAVE == 1) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        u32 pair = load_word(buffer + element(site, i, 0));
        values[0][i] = unpack<T>(pair, 0), values[1][i] = unpack<T>(pair, 1);
      }
    } else {
#pragma unroll
      for (u32 half = 0; half < HALVES; ++half) {
        u32 words[4];
        load_transposed(buffer + matrix_row(site, half), words);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[half][i] = unpack<T>(words[i / 2], i % 2);
      }
    }
  }
  static DEVICE void write(const Site& site, u32 buffer, const Values& values) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8 * HALVES; ++i) store_word(buffer + element(site, i % 8, i / 8), __float_as_uint(values[i / 8][i % 8]));
    } else if constexpr (INTERLEAVED && INTERLEAVE == 1) {
#pragma unroll
      for (int i = 0; i < 8; ++i) store_word(buffer + element(site, i, 0), pack<T>(values[0][i], values[1][i]));
    } else {
#pragma unroll
      for (u32 half = 0; half < HALVES; ++half) {
        const float* v = values[half];
{{#if (eq hopper true)}}
        store_transposed(buffer + matrix_row(site, half),
                         {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])});
{{else}}
        __syncwarp();  // other lanes have read the inputs that lay here
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
          const u32 at = offset(lane_id() / 4, site.octet(i % 2) * 8 + lane_id() % 4 * 2, half) + i / 2 * 8 * 128;
          store_word(buffer + at, transposed(pack<T>(v[2 * i], v[2 * i + 1])));
        }
{{/if}}
      }
    }
  }
};
