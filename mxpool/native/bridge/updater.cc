// What native/updater.py would need a call per array for, or has no call for.
#include <dmlc/strtonum.h>

#include "../abi/abi.h"

namespace mxpool {

using mxnet::NDArray;

// The elements of all the arrays, or 0 unless each is dense float32 on the CPU and has some.
MXPOOL_EXPORT size_t mxpool_count_floats(const NDArray* const* arrays, int count) {
  size_t total = 0;
  for (int index = 0; index < count; ++index) {
    const NDArray& array = *arrays[index];
    if (array.is_none() || array.storage_type() != mxnet::kDefaultStorage ||
        array.dtype() != mshadow::kFloat32 || array.ctx().dev_mask() != mxnet::Context::kCPU ||
        array.shape().ndim() < 1 || !mxnet::shape_is_known(array.shape()) ||
        array.shape().Size() == 0) {
      return 0;
    }
    total += array.shape().Size();
  }
  return total;
}

// As an operator reads a float parameter, which is not always to the nearest float.
MXPOOL_EXPORT float mxpool_parse_float(const char* text) { return dmlc::strtof(text, nullptr); }

}  // namespace mxpool
