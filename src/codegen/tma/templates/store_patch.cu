// Writes a thread's 8 elements of an epilogue tile as 16-bit floats, where `Layout` puts that half in the buffer.
template <class T, class Layout>
DEVICE void store_patch(const ThreadCoord& coord, u32 buffer, u32 half, const float* v) {
  stmatrix<!ROWS_ON_M>(buffer + Layout::matrix_row(coord, half),
                       {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])});
}
