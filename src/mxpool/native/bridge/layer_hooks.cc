// The hooks of a layer, and their installation.
//
// A layer that takes over some nodes of one of stock's operators is a second operator with the same
// name. The parser moves a node between the two, so the others never meet any code of mxpool's, and
// a saved graph reads the same either way.
#include <algorithm>
#include <set>

#include "layer.h"

namespace mxpool {
namespace {

void parse(const Layer& layer, NodeAttrs* attrs) {
  if (!layer.takes(*attrs)) {
    attrs->op = layer.stock_op;
    return layer.stock_parse(attrs);
  }
  attrs->parsed = layer.describe(*attrs)->stock.parsed;
  attrs->op = layer.own;
}

uint32_t count_inputs(const LayerPass& self, const NodeAttrs& attrs) {
  const auto node = self.layer.describe(attrs);
  return self.backward ? 1 + node->saved.size() : node->inputs.size();
}

uint32_t count_outputs(const LayerPass& self, const NodeAttrs& attrs) {
  const auto node = self.layer.describe(attrs);
  return self.backward ? node->inputs.size() - node->auxiliary.size() : node->outputs.size();
}

uint32_t count_visible_outputs(const Layer&, const NodeAttrs&) { return 1; }

Names input_names(const Layer& layer, const NodeAttrs& attrs) {
  return layer.describe(attrs)->inputs;
}

Names output_names(const Layer& layer, const NodeAttrs& attrs) {
  return layer.describe(attrs)->outputs;
}

bool contains(const Indices& indices, uint32_t index) {
  return std::count(indices.begin(), indices.end(), index);
}

Indices mutated_inputs(const LayerPass& self, const NodeAttrs& attrs) {
  const auto node = self.layer.describe(attrs);
  if (!self.backward) return node->auxiliary;
  Indices result;
  for (size_t index = 0; index < node->saved.size(); ++index) {
    if (contains(node->auxiliary, node->saved[index])) result.push_back(1 + index);
  }
  return result;
}

template <class List>
bool assign(const List& all, List* in, List* out) {
  out->assign(all.begin() + in->size(), all.end());
  in->assign(all.begin(), all.begin() + in->size());
  return true;
}

bool infer_shape(const Layer& layer, const NodeAttrs& attrs, ShapeVector* in, ShapeVector* out) {
  if (!mxnet::ndim_is_known(in->front())) return false;
  ShapeVector all = *in;
  all.insert(all.end(), out->begin(), out->end());
  std::string known = to_text(all) + ';';
  for (const auto& shape : all) known += mxnet::ndim_is_known(shape) ? '1' : '0';
  return assign<ShapeVector>(*ask<AllShapes>(layer.name, attrs.dict, known), in, out);
}

bool infer_type(const Layer& layer, const NodeAttrs& attrs, Ints* in, Ints* out) {
  if (in->front() == -1) in->front() = out->front();
  if (in->front() == -1) return false;
  return assign<Ints>(*ask<AllDtypes>(layer.name, attrs.dict, to_text(*in)), in, out);
}

bool infer_storage(const Layer&, const NodeAttrs&, int device, DispatchMode* mode, Ints* in,
                   Ints* out) {
  return dispatch_dense(device, mode, in, out);
}

using InferStorage = Function<bool(const NodeAttrs&, int, DispatchMode*, Ints*, Ints*)>;

struct Leftover {
  const Layer& layer;
  InferStorage stock;
};

// A node that was parsed before the import is still stock's, whose CPU code would misread it.
bool refuse_leftover(const Leftover& self, const NodeAttrs& attrs, int device, DispatchMode* mode,
                     Ints* in, Ints* out) {
  if (device == mshadow::cpu::kDevMask && self.layer.takes(attrs)) {
    fail(self.layer.name +
         " is part of a graph that was built before `import mxpool`; build it again");
  }
  return self.stock(attrs, device, mode, in, out);
}

std::vector<mxnet::ResourceRequest> resources(const Layer&, const NodeAttrs&, int device,
                                              DispatchMode) {
  if (device == mshadow::cpu::kDevMask) return {};
  return {mxnet::ResourceRequest::kTempSpace};  // for stock's GPU code
}

mxnet::OpStatePtr create_state(const Layer& layer, const NodeAttrs& attrs, mxnet::Context context,
                               const ShapeVector& shapes, const Ints& dtypes) {
  const int threads = recommended_threads(openmp(), true);
  const std::string use = to_text(shapes, dtypes, context) + ';' + std::to_string(threads);
  const auto routines = ask<Routines>(layer.name, attrs.dict, purpose(attrs) + (';' + use));
  return mxnet::OpStatePtr::Create<LayerState>(
      LayerState{layer.describe(attrs), routines, threads, kInferMode});
}

Entries gradient(const Layer& layer, const nnvm::ObjectPtr& pointer, const Entries& incoming) {
  const Node& node = mirror(pointer);
  const auto signature = layer.describe(node.attrs);
  const uint32_t count = node.inputs.size();
  Entries inputs{incoming[0]}, result;
  for (const uint32_t index : signature->saved) {
    inputs.push_back(index < count ? node.inputs[index]
                                   : nnvm::NodeEntry(pointer, index - count, 0));
  }
  const std::string name = node.attrs.name + "_backward";
  const auto backward =
      make_node(layer.backward_name.c_str(), name, &inputs, &node.attrs.dict, &pointer);
  for (uint32_t index = 0, output = 0; index < count; ++index) {
    if (contains(signature->auxiliary, index)) {
      result.emplace_back(make_node("_NoGradient", "NoGradient", nullptr, nullptr, nullptr));
    } else {
      result.emplace_back(backward, output++, 0);
    }
  }
  return result;
}

// For sparse inputs, which MXNet first makes dense.
void run_on_blobs(const LayerPass& self, const mxnet::OpStatePtr& handle,
                  const mxnet::OpContext& context, const Blobs& inputs, const Requests& requests,
                  const Blobs& outputs) {
  run_layer(self, handle, context, as_arrays(inputs), requests, as_arrays(outputs));
}

// Only a layer whose arrays are those of stock's operator gets a state on a GPU.
void run_on_gpu(const LayerPass& self, const mxnet::OpStatePtr& handle,
                const mxnet::OpContext& context, const Blobs& inputs, const Requests& requests,
                const Blobs& outputs) {
  const NodeAttrs& stock = handle.get_state<LayerState>().node->stock;
  self.layer.stock_gpu[self.backward](stock, context, inputs, requests, outputs);
}

nnvm::Op& install_pass(const std::string& name, const Layer& layer, bool backward) {
  nnvm::Op& op = register_or_get(op_registry(), name);
  const LayerPass& self = *new LayerPass{layer, backward};
  replace(op.get_num_inputs, hook(count_inputs, self));
  replace(op.get_num_outputs, hook(count_outputs, self));
  set_attribute(op, "FMutateInputs", hook(mutated_inputs, self));
  set_attribute(op, "FInferStorageType", hook(infer_storage, layer));
  set_attribute(op, "FResourceRequestEx", hook(resources, layer));
  set_attribute(op, "FStatefulComputeEx<cpu>", hook(run_layer, self));
  set_attribute(op, "FStatefulCompute<cpu>", hook(run_on_blobs, self));
  set_attribute(op, "FStatefulCompute<gpu>", hook(run_on_gpu, self));
  set_attribute(op, "TIsMKLDNN", true);
  set_attribute(op, "TIsBackward", backward);
  set_attribute(op, "TIsLayerOpBackward", backward);
  return op;
}

void share_name_with_stock(Layer& layer, nnvm::Op& own) {
  nnvm::Op& stock = register_or_get(op_registry(), layer.name);
  const nnvm::Op& stock_backward = register_or_get(op_registry(), "_backward_" + layer.name);
  own.name = layer.name;
  layer.stock_op = &stock;
  layer.stock_parse = member<void(NodeAttrs*)>(stock.attr_parser);
  layer.stock_gpu[false] = get_attribute<StockCompute>(stock, "FCompute<gpu>");
  layer.stock_gpu[true] = get_attribute<StockCompute>(stock_backward, "FCompute<gpu>");
  replace(stock.attr_parser, hook(parse, layer));
  const auto* leftover =
      new Leftover{layer, get_attribute<InferStorage>(stock, "FInferStorageType")};
  set_attribute(stock, "FInferStorageType", hook(refuse_leftover, *leftover));
}

}  // namespace
}  // namespace mxpool

// Adds a layer. `takes_over` is null-terminated: an attribute and its values, or else nothing.
MXPOOL_EXPORT void mxpool_install_layer(const char* name, const char* doc,
                                        const char* const* arguments,
                                        const char* const* takes_over) {
  using namespace mxpool;
  static std::set<std::string> installed;
  if (!installed.insert(name).second) return;
  const std::string registered = (*takes_over ? "_mxpool_" : "") + std::string(name);
  Layer& layer = *new Layer{name, "_backward" + registered};
  nnvm::Op& op = install_pass(registered, layer, false);
  install_pass(layer.backward_name, layer, true);
  layer.own = &op;
  document(op, doc, arguments);
  replace(op.attr_parser, hook(parse, layer));
  set_attribute(op, "FNumVisibleOutputs", hook(count_visible_outputs, layer));
  set_attribute(op, "FListInputNames", hook(input_names, layer));
  set_attribute(op, "FListOutputNames", hook(output_names, layer));
  set_attribute(op, "FInferShape", hook(infer_shape, layer));
  set_attribute(op, "FInferType", hook(infer_type, layer));
  set_attribute(op, "FCreateOpState", hook(create_state, layer));
  set_attribute(op, "FGradient", hook(gradient, layer));
  if (*takes_over == nullptr) return;
  layer.key = *takes_over;
  while (*++takes_over) layer.values.push_back(*takes_over);
  share_name_with_stock(layer, op);
}
