// PReLU's gradient reads dy for the slopes after it has written dx, so the two must not share
// memory.
#include "../abi/abi.h"

namespace mxpool {
namespace {

using Pairs = std::vector<std::pair<int, int>>;

Pairs in_place(const Function<Pairs(const NodeAttrs&)>& stock, const NodeAttrs& attrs) {
  return attrs.dict.get("act_type") == "prelu" ? Pairs() : stock(attrs);
}

}  // namespace

MXPOOL_EXPORT int mxpool_guard_prelu() {
  return wrap_attribute("_backward_LeakyReLU", "FInplaceOption", in_place);
}

}  // namespace mxpool
