// ---- Auxiliary tensors: inputs and outputs as large as the product, which pass through shared memory ----

constexpr u32 BOX_BYTES = FRAGMENT_ROWS * 128;  // a *box* is what one copy moves: 16 swizzled rows of 128 bytes

// All the memory of an output, for clearing the rows that belong to no group.
struct OutputMemory {
{{fields.OutputMemory}}
};

DEVICE void clear_rows(const OutputMemory& memory, u32 from, u32 to, u64 thread, u64 threads) {
#pragma unroll 1
  for (u64 at = from * memory.pitch + thread * 16; at < to * memory.pitch; at += threads * 16)
    *reinterpret_cast<uint4*>(memory.data + at) = {};
}

// Where an epilogue tile lies. Its rows stop at `end`. A weight gradient has a `matrix` for each group.
struct EpiTileCoord { u32 matrix, col, row, end; };

// The tensor's boxes start OFFSET bytes into an epilogue tile's buffer.
template <class T, u32 HALVES, u32 OFFSET>
struct AuxTensor {
  using Values = float[HALVES][8];
  static constexpr u32 BOXES = HALVES * sizeof(T) / 2, BOX_COLS = 128 / sizeof(T);
  static constexpr bool INTERLEAVED = HALVES == 2 && INTERLEAVE != 0;

  static DEVICE Coordinates coordinates(u32 box, EpiTileCoord at) {
    if (INTERLEAVED) return clipped(2 * at.col + box * BOX_COLS, 0, at.row, at.end);
    return clipped(at.col + box * BOX_COLS % EPI_TILE_COLS, at.matrix + box * BOX_COLS / EPI_TILE_COLS, at.row, at.end);
  }
  static DEVICE void load(const TensorMap& map, u32 buffer, EpiTileCoord coord, Barrier& barrier) {
#pragma unroll
    for (u32 box = 0; box < BOXES; ++box)
      load_box(buffer + OFFSET + box * BOX_BYTES, map, coordinates(box, coord), barrier);
  }
  static DEVICE void store(const TensorMap& map, u32 buffer, EpiTileCoord coord) {
#pragma unroll
    for (u32 box = 0; box < BOXES; ++box)
      store_box(buffer + OFFSET + box * BOX_BYTES, map, coordinates(box, coord));
  }

  static DEVICE u32 offset(u32 row, u32 col, u32 half) {
    u32 byte = sizeof(T) * (HALVES == 1 ? col : position(EPI_TILE_COLS, col, half));
    return OFFSET + byte / 128 * BOX_BYTES + row * 128 + (byte % 128 ^ row % 8 * 16);
  }
  static DEVICE u32 element(const ThreadCoord& coord, int i, u32 half) { return offset(coord.epi_row(i), coord.epi_col(i), half); }
  // For ldmatrix: each lane gives the address of one row of one of the warp's four 8 x 8 matrices.
  static DEVICE u32 matrix_row(const ThreadCoord& coord, u32 half) {
    const u32 along_m = lane_id() / 8 % 2, along_n = lane_id() / 16;
    return offset((ROWS_ON_M ? along_m : along_n) * 8 + lane_id() % 8, coord.col_octet(ROWS_ON_M ? along_n : along_m) * 8, half);
  }

  // Floats move one by one, neighbouring 16-bit halves as one word, and other 16-bit values as matrices.
  static DEVICE void read(const ThreadCoord& coord, u32 buffer, Values& values) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8 * HALVES; ++i) values[i / 8][i % 8] = __uint_as_float(ld_shared(buffer + element(coord, i % 8, i / 8)));
    } else if constexpr (INTERLEAVED && INTERLEAVE == 1) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        u32 pair = ld_shared(buffer + element(coord, i, 0));
        values[0][i] = unpack<T>(pair, 0), values[1][i] = unpack<T>(pair, 1);
      }
    } else {
#pragma unroll
      for (u32 half = 0; half < HALVES; ++half) {
        u32 words[4];
        (ROWS_ON_M ? ldmatrix : ldmatrix_trans)(buffer + matrix_row(coord, half), words);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[half][i] = unpack<T>(words[i / 2], i % 2);
      }
    }
  }
  static DEVICE void write(const ThreadCoord& coord, u32 buffer, const Values& values) {
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 8 * HALVES; ++i) st_shared(buffer + element(coord, i % 8, i / 8), __float_as_uint(values[i / 8][i % 8]));
    } else if constexpr (INTERLEAVED && INTERLEAVE == 1) {
#pragma unroll
      for (int i = 0; i < 8; ++i) st_shared(buffer + element(coord, i, 0), pack<T>(values[0][i], values[1][i]));
    } else {
#pragma unroll
      for (u32 half = 0; half < HALVES; ++half) store_patch<T, AuxTensor>(coord, buffer, half, values[half]);
    }
  }
};
