// The few CUDA calls that must do something for MXNet to run on a "GPU" in host memory.
// build.py adds every other one, as a function that only reports success.
#include <stdlib.h>
#include <string.h>

int kernels_launched;
static __thread int current_device;

int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaSetDevice(int device) { return current_device = device, 0; }
int cudaGetDevice(int* device) { return *device = current_device, 0; }
int cudaDriverGetVersion(int* version) { return *version = 11020, 0; }
int cudaDeviceGetAttribute(int* value, int attribute) {
  enum { kMajor = 75, kMinor = 76 };
  return *value = attribute == kMajor ? 7 : attribute == kMinor ? 0 : 1024, 0;
}
int cudaMemGetInfo(size_t* available, size_t* total) { return *available = *total = 1UL << 33, 0; }
int cudaMalloc(void** data, size_t size) { return *data = calloc(size, 1), 0; }
int cudaHostAlloc(void** data, size_t size) { return cudaMalloc(data, size); }
// A stream is a number that tells its device.
int cudaStreamCreate(long* stream) { return *stream = 1000 + current_device, 0; }
int cudaMemcpy(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemcpy2DAsync(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
                      size_t height) {
  while (height--) memcpy(to + height * to_pitch, from + height * from_pitch, width);
  return 0;
}
int cudaLaunchKernel(void) { return ++kernels_launched, 0; }
int nvrtcVersion(int* major, int* minor) { return *major = 11, *minor = 2, 0; }
const char* cudaGetErrorString(void) { return "an error from the stand-in"; }
