// From NDArrays to pointers, in whichever physical format a launch works in.
#pragma once

#include "../abi/abi.h"

namespace mxpool {

// How a channels-first array lies in memory.
struct Format {
  int64_t inner = 0;     // channels side by side, as oneDNN put them; 0 for plain row-major order
  bool blocked = false;  // nChw16c and its like, as against nhwc
};

// The plain format if the array is in one that no launch could take.
Format format_of(const mxnet::NDArray& array);

size_t bytes_of(const mxnet::NDArray& array);

// The buffers of one call. An array that is not in the format goes through a copy.
class Buffers {
 public:
  explicit Buffers(Format format) : format_(format) {}
  const void* read(const mxnet::NDArray& array);
  // `aliased` says that the call also reads this array's memory.
  void* write(const mxnet::NDArray& array, bool add, bool aliased);
  // Somewhere to put an output that nobody wants.
  void* discard(const mxnet::NDArray& array);
  // Copies results back, and lets go of MXNet's oneDNN handles.
  void finish();

 private:
  bool fits(const mxnet::NDArray& array) const;
  mxnet::NDArray scratch_like(const mxnet::NDArray& array);
  void* adopt_format(const mxnet::NDArray& array) const;

  Format format_;
  std::vector<mxnet::NDArray> scratch_;
  std::vector<std::pair<mxnet::NDArray, mxnet::NDArray>> copy_back_;
};

}  // namespace mxpool
