// Gives a routine's steps to threads.
#pragma once

#include "protocol.h"

namespace mxpool {

// A step whose arrays have been found.
struct DueStep {
  const Step* step;
  const void* arrays[Call::kArrays];
  bool add;
  int64_t status;
};

// Gives the first step that failed, if any did. Some of those after it may have run.
const DueStep* launch(std::vector<DueStep>& steps, int threads, void* stream);

}  // namespace mxpool
