// Writes a thread's 8 elements of an epilogue tile as 16-bit floats, at `buffer + offset(row, col)`.
template <class T, class Offset> DEVICE void store_transposed(const ThreadCoord& coord, u32 buffer, const float* v, Offset offset) {
  stmatrix_trans(buffer + offset(lane_id() / 16 * 8 + lane_id() % 8, coord.col_octet(lane_id() / 8 % 2) * 8),
                 {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])});
}
