// Writes a thread's 8 elements of an epilogue tile as 16-bit floats, at `buffer + offset(row, col)`.
template <class T, class Offset> DEVICE void store_transposed(const ThreadCoord& coord, u32 buffer, const float* v, Offset offset) {
  __syncwarp();  // other lanes have read the inputs that lay here
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 at = offset(lane_id() / 4, coord.col_octet(i % 2) * 8 + lane_id() % 4 * 2) + i / 2 * 8 * 128;
    st_shared(buffer + at, movmatrix_trans(pack<T>(v[2 * i], v[2 * i + 1])));
  }
}
