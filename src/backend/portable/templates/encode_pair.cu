// Two values, the first in the low bits. sm_80 has no instruction for this.
template <Element ELEMENT> DEVICE u32 encode_pair(float first, float second) {
  return encode<ELEMENT>(first) | encode<ELEMENT>(second) << (ELEMENT == Element::E2m1 ? 4 : 8);
}
