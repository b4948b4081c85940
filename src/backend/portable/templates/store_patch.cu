// Writes a thread's 8 elements of an epilogue tile as 16-bit floats, where `Layout` puts that half in the buffer.
template <class T, class Layout>
DEVICE void store_patch(const ThreadCoord& coord, u32 buffer, u32 half, const float* v) {
  __syncwarp();  // other lanes have read the inputs that lay here
#pragma unroll
  for (u32 i = 0; i < 4; ++i) {
    const u32 at = Layout::offset(lane_id() / 4, coord.col_octet(i % 2) * 8 + lane_id() % 4 * 2, half) + i / 2 * 8 * 128;
    st_shared(buffer + at, movmatrix_trans(pack<T>(v[2 * i], v[2 * i + 1])));
  }
}
