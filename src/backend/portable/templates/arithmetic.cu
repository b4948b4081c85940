// ---- Addresses and divisions, which need no care beside mma.sync ----

template <class T> DEVICE T* ptr_add(T* pointer, u32 index) { return pointer + index; }
DEVICE u64 mul_wide(u32 a, u64 b) { return a * b; }
DEVICE u32 fast_div(u32 a, u32 b) { return a / b; }
DEVICE u32 fast_ceil_div(u32 a, u32 b) { return fast_div(a + b - 1, b); }
