// What only CUDA compiles. The tests replace this file to run the others on the host.

#define FORCE_INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ __launch_bounds__(kMaxThreads)

// A float that keeps subnormals. CuPy's -ftz=true flushes them in C++, but not in inline PTX.
struct Float {
  float value;

  Float() = default;
  FORCE_INLINE Float(float from) : value(from) {}
  FORCE_INLINE Float(int from) : value(from) {}
  FORCE_INLINE explicit Float(double from) {
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(value) : "d"(from));
  }
  FORCE_INLINE explicit operator float() const { return value; }
  FORCE_INLINE explicit operator double() const {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
  }
};

#define ARITHMETIC(name, instruction)                                             \
  FORCE_INLINE Float name(Float a, Float b) {                                     \
    asm(instruction " %0, %1, %2;" : "=f"(a.value) : "f"(a.value), "f"(b.value)); \
    return a;                                                                     \
  }
#define COMPARISON(name, test)                                               \
  FORCE_INLINE bool name(Float a, Float b) {                                 \
    int holds;                                                               \
    asm("{.reg .pred p; setp." test ".f32 p, %1, %2; selp.s32 %0, 1, 0, p;}" \
        : "=r"(holds)                                                        \
        : "f"(a.value), "f"(b.value));                                       \
    return holds;                                                            \
  }
ARITHMETIC(operator+, "add.f32")
ARITHMETIC(operator*, "mul.f32")
ARITHMETIC(operator/, "div.rn.f32")
COMPARISON(operator==, "eq")
COMPARISON(operator<=, "le")
#if __CUDA_ARCH__ >= 800
ARITHMETIC(max_or_nan, "max.NaN.f32")
#endif

FORCE_INLINE Float fma(Float a, Float b, Float c) {
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(c.value) : "f"(a.value), "f"(b.value), "f"(c.value));
  return c;
}

FORCE_INLINE Float sqrt(Float a) {
  asm("sqrt.rn.f32 %0, %1;" : "=f"(a.value) : "f"(a.value));
  return a;
}

// Within one unit in the last place, and exact for a power of 2.
FORCE_INLINE float reciprocal(float a) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(a) : "f"(a));
  return a;
}

FORCE_INLINE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FORCE_INLINE float half_to_float(unsigned bits) {
  float value;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low;}"
      : "=f"(value)
      : "r"(bits));
  return value;
}

FORCE_INLINE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Copies 16 aligned bytes to shared memory. They are there after `wait_for_copies`.
FORCE_INLINE void copy_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  const unsigned shared = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(from));
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

FORCE_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

FORCE_INLINE char* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<char*>(memory);
}
