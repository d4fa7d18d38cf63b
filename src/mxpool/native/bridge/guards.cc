// Guards around stock's own code, where it would crash or give wrong numbers.
#include "operator.h"

namespace mxpool {
namespace {

using mxnet::NDArray;
using Quantize = Function<nnvm::ObjectPtr(const NodeAttrs&)>;
using InPlacePairs = std::vector<std::pair<int, int>>;
using InPlace = Function<InPlacePairs(const NodeAttrs&)>;
using Compute = Function<void(const NodeAttrs&, const mxnet::OpContext&, const Arrays&,
                              const Requests&, const Arrays&)>;

int axis_of(const NodeAttrs& batch_norm) {
  return std::atoi(batch_norm.dict.get("axis", "1").c_str());
}

bool select_channels_first(void* selector, const Node& node, const void* inferred) {
  const std::string layout = node.attrs.dict.get("layout");
  const bool channels_last = !layout.empty() && layout.back() == 'C';
  return !channels_last && select_convolution(selector, node, inferred);
}

// A fused node has one output, so what it takes in must have no other reader. Stock's selector is
// not told of all: not of a graph's outputs, nor of a reader that another fused node has taken.
// The pass works on a copy of the graph, in which every reference to a node is a use of it.
bool can_fuse(const Node& node, const Node& next) {
  for (const auto& input : next.inputs) {
    if (&mirror(input.node) == &node && input.node.use_count() > 1) return false;
  }
  if (next.attrs.op == nullptr || next.attrs.op->name != "BatchNorm") return true;
  const auto outputs = get_attribute<Count>(*next.attrs.op, "FNumVisibleOutputs");
  return axis_of(next.attrs) == 1 && outputs(next.attrs) == 1;
}

// The selector must still hear of a follower that it cannot have, and no node can follow itself.
template <bool (*stock)(void*, const Node&, const Node&)>
bool select_safe_follower(void* selector, const Node& node, const Node& next) {
  return stock(selector, node, can_fuse(node, next) ? next : node);
}

nnvm::ObjectPtr quantize_batch_norm(const Quantize& stock, const NodeAttrs& attrs) {
  return axis_of(attrs) == 1 ? stock(attrs) : not_quantized(attrs);
}

// PReLU's gradient reads dy for the slopes after it has written dx.
InPlacePairs leaky_relu_gradient_in_place(const InPlace& stock, const NodeAttrs& attrs) {
  return attrs.dict.get("act_type") == "prelu" ? InPlacePairs() : stock(attrs);
}

// Stock sees any data but NCHW as (outer, C, 1, inner), and writes to a view of that shape. With
// axes of length 1, oneDNN's cache may give it a primitive that has the same layout under another
// name. A view cannot take that name, and stock then follows a null pointer. So it gets no view.
void run_batch_norm(const Compute& stock, const NodeAttrs& attrs, const mxnet::OpContext& context,
                    const Arrays& inputs, const Requests& requests, const Arrays& outputs) {
  const mxnet::TShape& shape = inputs[0].shape();
  const int rank = shape.ndim(), axis = axis_of(attrs), dtype = inputs[0].dtype();
  const bool uses_onednn = dtype == mshadow::kFloat32 || dtype == mshadow::kBfloat16;
  const bool as_it_is = axis == 1 && rank == 4;
  if (!uses_onednn || shape.Size() == 0 || (as_it_is && !outputs[0].IsView())) {
    return stock(attrs, context, inputs, requests, outputs);
  }
  const int channel = (axis + rank) % rank;
  const auto product = [&](int from, int to) -> int64_t { return shape.ProdShape(from, to); };
  const mxnet::TShape folded{product(0, channel), shape[channel], 1, product(channel + 1, rank)};
  Arrays plain_inputs = inputs, whole_outputs = outputs;
  if (inputs[0].IsMKLDNNData()) plain_inputs[0] = inputs[0].Reorder2Default();
  Buffers buffers({});
  void* result = buffers.write(outputs[0], false, false);
  whole_outputs[0] =
      NDArray(mxnet::TBlob(result, as_it_is ? shape : folded, mshadow::cpu::kDevMask, dtype), 0);
  stock(attrs, context, plain_inputs, requests, whole_outputs);
  buffers.finish();
}

// Replaces one of an operator's hooks by one that is handed the old one first.
template <class Stock, class Result, class... Args>
void wrap(const char* name, const char* attribute, Result (*own)(const Stock&, Args...)) {
  const nnvm::Op& op = register_or_get(op_registry(), name);
  set_attribute(op, attribute, hook(own, *new Stock(get_attribute<Stock>(op, attribute))));
}

// The selectors' classes are in no header, and are made by name, so this edits their tables.
bool guard() {
  wrap("BatchNorm", "FQuantizedOp", quantize_batch_norm);
  wrap("BatchNorm", "FComputeEx<cpu>", run_batch_norm);
  wrap("_contrib_BatchNormWithReLU", "FComputeEx<cpu>", run_batch_norm);
  wrap("_backward_LeakyReLU", "FInplaceOption", leaky_relu_gradient_in_place);
  return override_method(convolution_selector_vtable, select_convolution, select_channels_first) &&
         override_method(convolution_selector_vtable, select_follower,
                         select_safe_follower<select_follower>) &&
         override_method(dense_selector_vtable, select_dense_follower,
                         select_safe_follower<select_dense_follower>);
}

}  // namespace
}  // namespace mxpool

// Returns whether it could.
MXPOOL_EXPORT int mxpool_guard_stock_passes() {
  static const bool guarded = mxpool::guard();
  return guarded;
}
