// Keeps stock's fusion and quantization passes off nodes that they would take for channels-first.
#include <algorithm>

#include "operator.h"

namespace mxpool {
namespace {

using Quantize = Function<nnvm::ObjectPtr(const NodeAttrs&)>;

bool normalizes_another_axis(const NodeAttrs& attrs) {
  return attrs.op && attrs.op->name == "BatchNorm" &&
         std::atoi(attrs.dict.get("axis", "1").c_str()) != 1;
}

bool select_channels_first(void* selector, const Node& node, const void* inferred) {
  const std::string layout = node.attrs.dict.get("layout");
  const bool channels_last = !layout.empty() && layout.back() == 'C';
  return !channels_last && select_convolution(selector, node, inferred);
}

// The selector must still hear of a follower that it cannot have, and no node can follow itself.
bool select_channels_first_follower(void* selector, const Node& node, const Node& next) {
  return select_follower(selector, node, normalizes_another_axis(next.attrs) ? node : next);
}

nnvm::ObjectPtr quantize_batch_norm(const Quantize& stock, const NodeAttrs& attrs) {
  return normalizes_another_axis(attrs) ? not_quantized(attrs) : stock(attrs);
}

// The selector's class is in no header, and its property makes it by name, so this edits its table.
template <class Method>
bool override_method(Method* stock, Method* own) {
  constexpr int kEntries = 12;
  void** const end = convolution_selector_vtable + kEntries;
  void** const entry = std::find(convolution_selector_vtable, end, reinterpret_cast<void*>(stock));
  return entry != end && override_entry(entry, own);
}

bool guard() {
  const nnvm::Op& batch_norm = register_or_get(op_registry(), "BatchNorm");
  const auto* stock = new Quantize(get_attribute<Quantize>(batch_norm, "FQuantizedOp"));
  set_attribute(batch_norm, "FQuantizedOp", hook(quantize_batch_norm, *stock));
  return override_method(select_convolution, select_channels_first) &&
         override_method(select_follower, select_channels_first_follower);
}

}  // namespace
}  // namespace mxpool

// Returns whether it could.
MXPOOL_EXPORT int mxpool_guard_stock_passes() {
  static const bool guarded = mxpool::guard();
  return guarded;
}
