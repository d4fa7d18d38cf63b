#pragma once

#include "../abi/abi.h"

namespace mxpool {

inline int axis_of(const NodeAttrs& batch_norm) {
  return std::atoi(batch_norm.dict.get("axis", "1").c_str());
}

}  // namespace mxpool
