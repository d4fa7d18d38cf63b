// Guards around stock's MKLDNN fusion pass, and the nodes that it makes.
#include <cstring>

#include "../bridge/buffers.h"
#include "batch_norm.h"

namespace mxpool {
namespace {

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

// A fused node packs its weights, with any BatchNorm folded in, when it first runs, and at most
// looks at the weight's version again. Here it gets a new state whenever any parameter changes.
struct FusedState {
  const CreateState& create;
  NodeAttrs attrs;  // what a state is made from: the parsed attributes and the subgraph
  bool quantized, with_sum;
  mxnet::OpStatePtr stock;
  std::string parameters;
};

mxnet::OpStatePtr create_fused_state(const CreateState& stock, const NodeAttrs& attrs,
                                     mxnet::Context, const ShapeVector&, const Ints&) {
  const auto flag = [&](const char* key) {
    return std::strchr("tT1", attrs.dict.get(key, "0")[0]);
  };
  const NodeAttrs copy{attrs.op, attrs.name, {}, attrs.parsed, attrs.subgraphs};
  return mxnet::OpStatePtr::Create<FusedState>(
      FusedState{stock, copy, bool(flag("quantized")), bool(flag("with_sum"))});
}

// The weight's version, and the others' values: each run counts as a write to the statistics. A
// quantized node's parameters cannot be changed one by one, and its other inputs are data.
std::string fingerprint(const FusedState& state, const Arrays& inputs) {
  std::string text = std::to_string(inputs[1].version());
  for (size_t index = 2; !state.quantized && index + state.with_sum < inputs.size(); ++index) {
    const mxnet::NDArray plain = inputs[index].Reorder2Default();
    text.append(static_cast<const char*>(plain.data().dptr_), bytes_of(plain));
  }
  return text;
}

void run_fused(const Compute<mxnet::OpStatePtr, Arrays>& stock, const mxnet::OpStatePtr& handle,
               const mxnet::OpContext& context, const Arrays& inputs, const Requests& requests,
               const Arrays& outputs) {
  FusedState& state = handle.get_state<FusedState>();
  if (std::string now = fingerprint(state, inputs); now != state.parameters) {
    state.stock = state.create(state.attrs, context.run_ctx.ctx, {}, {});
    state.parameters = std::move(now);
  }
  stock(state.stock, context, inputs, requests, outputs);
}

}  // namespace

// The selectors' classes are in no header, and are made by name, so this edits their tables.
MXPOOL_EXPORT int mxpool_guard_fusion() {
  return override_method(convolution_selector_vtable, select_convolution, select_channels_first) &&
         override_method(convolution_selector_vtable, select_follower,
                         select_safe_follower<select_follower>) &&
         override_method(dense_selector_vtable, select_dense_follower,
                         select_safe_follower<select_dense_follower>);
}

MXPOOL_EXPORT int mxpool_refresh_fused_weights() {
  const auto wrap = [](const char* op) {
    return wrap_attribute(op, "FCreateOpState", create_fused_state) &&
           wrap_attribute(op, "FStatefulComputeEx<cpu>", run_fused);
  };
  return wrap("_sg_mkldnn_conv") && wrap("_sg_mkldnn_fully_connected");
}

}  // namespace mxpool
