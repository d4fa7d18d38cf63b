// Takes the location of device.cuh, so that the kernels' source compiles for the host.
// driver.c runs a block's threads as coroutines, which take turns from one barrier to the next.

#define FORCE_INLINE inline
#define KERNEL extern "C"
#define __shared__ static thread_local

extern "C" {
struct Thread {
  struct {
    unsigned x, y;
  } index, block, size;
  char* shared;
};
extern __thread Thread thread;
void __syncthreads();
double fabs(double), pow(double, double), copysign(double, double);
void* memcpy(void*, const void*, unsigned long);
}
#define threadIdx thread.index
#define blockIdx thread.block
#define blockDim thread.size

using Float = float;

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
T sqrt(T a) {
  return __builtin_sqrt(a);
}
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float reciprocal(float a) { return 1 / a; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ul * a * b >> 32; }
inline int __double2int_rn(double a) { return min(max(__builtin_rint(a), -0x1p31), 0x1p31 - 1); }
inline int __float2int_rn(float a) { return __double2int_rn(a); }
inline float half_to_float(unsigned short bits) {
  return __builtin_ia32_vcvtph2ps((short __attribute__((vector_size(16)))){short(bits)})[0];
}
inline unsigned short float_to_half(float value) {
  return __builtin_ia32_vcvtps2ph((float __attribute__((vector_size(16)))){value}, 0)[0];
}

inline void copy_async(void* to, const void* from) {
  struct alignas(16) Vector {
    char bytes[16];
  };
  *static_cast<Vector*>(to) = *static_cast<const Vector*>(from);
}
inline void wait_for_copies() { __syncthreads(); }
inline char* dynamic_shared_memory() { return thread.shared; }
