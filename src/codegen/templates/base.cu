// ---- Types, and the PTX that every kernel uses. NVRTC has no headers. ----

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
enum class bf16 : u16 {};
enum class f16 : u16 {};

#define DEVICE __device__ __forceinline__
#define INF __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fffffff)
#define OFFSET_OF(type, field) u64(__INTADDR__(&((type*)0)->field))  // NVRTC has no offsetof

constexpr u32 ALL_LANES = ~0u;

DEVICE constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE u32 lane_id() { return threadIdx.x % 32; }

DEVICE u32 smem_address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }
// This tells ptxas that all lanes agree, so the value can stay in a uniform register.
DEVICE u32 uniform(u32 value, u32 lane = 0) { return __shfl_sync(ALL_LANES, value, lane); }

// The last index below `count` that passes `test`, which must hold up to some index and fail after it.
// A whole warp calls this, and probes 32 indices at a time.
template <class Test> DEVICE u32 warp_search(u32 count, Test test) {
  u32 last = 0;
  for (u32 stride = count; stride > 1;) {
    stride = ceil_div(stride, 32);
    const u32 probe = last + lane_id() * stride;
    last += stride * (31 - __clz(__ballot_sync(ALL_LANES, probe < count && test(probe)) | 1));
  }
  return last;
}

// With programmatic dependent launch, a kernel may start while the one before it finishes. It must not touch global
// memory until this returns.
DEVICE void griddep_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// A kernel that `overlaps` the one before it needs nothing from that one, which has itself waited for all earlier ones. What
// those wrote may be stale in L1, so it is loaded from L2. The last block still waits, as the next kernel waits only for this.
DEVICE void griddep_wait_unless(bool overlaps) {
  if (!overlaps || blockIdx.x == gridDim.x - 1) griddep_wait();
}
// Lets the next kernel start, once every block has called this or ended.
DEVICE void griddep_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE u32 ld_shared(u32 from) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}
DEVICE void ld_shared_v4(u32 from, float* four) {
  asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3]) : "r"(from) : "memory");
}
DEVICE void st_shared(u32 to, u32 word) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory"); }
DEVICE void st_shared_v4(u32 to, const float (&four)[4]) {
  asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(to), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}
// Each lane gives the address of one row of one of four 8 x 8 matrices.
DEVICE void ldmatrix(u32 from, u32 (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}
DEVICE void ldmatrix_trans(u32 from, u32 (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
}

// A store under a predicate, for where a branch would keep neighbouring work from interleaving.
#define STORE_IF(wanted, what, to, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global." what "; }" ::"l"(to), "r"(u32(wanted)), __VA_ARGS__)

// Copies `bytes` bytes, and fills the rest of the 16 with zeros.
DEVICE void cp_async(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void cp_async_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Two floats as one word of 16-bit floats, rounded to nearest even, and back.
template <class T> DEVICE u32 pack(float low, float high);
template <class T> DEVICE float unpack(u32 word, int which);
template <> DEVICE u32 pack<bf16>(float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
template <> DEVICE u32 pack<f16>(float low, float high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
template <> DEVICE float unpack<bf16>(u32 word, int which) { return __uint_as_float(which ? word & 0xffff0000 : word << 16); }
template <> DEVICE float unpack<f16>(u32 word, int which) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(word >> 16 * which)));
  return value;
}

DEVICE float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf and fmaxf, these pass NaN on.
DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
