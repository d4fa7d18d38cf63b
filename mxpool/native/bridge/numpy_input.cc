// For native/numpy_input.py.
#include <nnvm/c_api.h>

#include <cstring>

#include "../abi/abi.h"

namespace mxpool {

// Nobody else has the array yet, so there is no need to wait for the engine.
MXPOOL_EXPORT int mxpool_new_array(const float* values, const int64_t* lengths, int rank,
                                   int device, mxnet::NDArray** result) try {
  const mxnet::TShape shape(lengths, lengths + rank);
  *result = new mxnet::NDArray(shape, mxnet::Context::CPU(device), false, mshadow::kFloat32);
  std::memcpy((*result)->data().dptr_, values, sizeof(float) * shape.Size());
  return 0;
} catch (const std::exception& error) {
  NNAPISetLastError(error.what());
  return -1;
}

}  // namespace mxpool
