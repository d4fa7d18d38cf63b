// The size and the number of the process's OpenMP teams.
#include "../abi/abi.h"

namespace mxpool {

// MXNet copies a large NumPy array with a team of the caller's, beside the engine's. Once the teams
// have more threads than there are cores, libgomp stops spinning between regions, for good, and
// every operator has to wake its team. So these copies take one thread.
MXPOOL_EXPORT int mxpool_copy_from_numpy(NDArrayHandle array, const void* data, size_t size) {
  const Team alone(1);
  return MXNDArraySyncCopyFromCPU(array, data, size);
}

MXPOOL_EXPORT int mxpool_copy_to_numpy(NDArrayHandle array, void* data, size_t size) {
  const Team alone(1);
  return MXNDArraySyncCopyToCPU(array, data, size);
}

// Threads that start later read the limit. This one and the engine's worker have read it already.
MXPOOL_EXPORT int mxpool_set_threads(int threads) {
  const auto adopt = [](void*, void*) { omp_set_num_threads(thread_limit()); };
  const mxnet::Context cpu = mxnet::Context::CPU();
  thread_limit() = threads;
  adopt(nullptr, nullptr);
  return MXEnginePushSync(adopt, nullptr, nullptr, &cpu, nullptr, 0, nullptr, 0);
}

}  // namespace mxpool
