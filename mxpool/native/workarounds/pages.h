// Memory for large results. malloc often maps fresh pages for them, and faulting those in takes
// longer than pooling does.
#pragma once

#include "../abi/abi.h"

namespace mxpool {

void ask_for_huge_pages(void* data, size_t bytes);
// If the array has no memory yet, gives it that of an earlier result which has since been freed.
void allocate_result(const mxnet::NDArray& array);

}  // namespace mxpool
