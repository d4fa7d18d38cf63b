// The hooks that MXNet calls for an operator, and their installation.
#include "../workarounds/eager.h"
#include "operator.h"

namespace mxpool {

bool Operator::takes(const NodeAttrs& attrs) const {
  return key.empty() || std::count(values.begin(), values.end(), attrs.dict.get(key));
}

// What a node of an operator that stock lacks holds once it is parsed. MXNet asks about every node
// in each pass of training.
using Parsed = std::shared_ptr<const Signature>;

std::shared_ptr<const Signature> Operator::describe(const NodeAttrs& attrs) const {
  if (!stock.parse && !attrs.parsed.empty()) return dmlc::unsafe_get<Parsed>(attrs.parsed);
  return Request(name).about(attrs.dict).ask<Signature>([this](Signature& node) {
    Dict& dict = node.stock.dict;
    for (auto& entry : node.stock_attributes) entry.next = std::exchange(dict.first, &entry);
    dict.size = node.stock_attributes.size();
    node.stock.op = stock.op;
    if (stock.parse) stock.parse(&node.stock);
  });
}

int64_t imperative_passes() {
  bool training = false, recording = false;
  MXAutogradIsTraining(&training), MXAutogradIsRecording(&recording);
  if (!recording) return 1 << (training ? kTrain : kInfer);
  return training ? 1 << kTrain | 1 << kBackward : 1 << kRecord | 1 << kPredictBackward;
}

namespace {

using mxnet::DispatchMode;
using mxnet::OpContext;
using mxnet::OpStatePtr;
using Entries = std::vector<nnvm::NodeEntry>;

// An operator that takes over only some of stock's nodes is a second one with the same name. The
// parser moves a node between the two, so the others never meet any code of mxpool's, and a saved
// graph reads the same either way. Stock's passes read attrs.parsed, so it stays stock's struct.
void parse(const Hooked& self, NodeAttrs* attrs) {
  const bool own = self.op.takes(*attrs);
  attrs->op = own ? self.op.registered[self.order] : self.op.stock.op;
  if (!own) return self.op.stock.parse(attrs);
  attrs->parsed.clear();
  const Parsed node = self.op.describe(*attrs);
  attrs->parsed = self.op.stock.parse ? node->stock.parsed : dmlc::any(node);
}

// A gradient operator's inputs are this many gradients, and then the saved arrays.
size_t count_heads(const Signature& node, Order order) {
  return (order == kBackwardOp ? node.differentiable_outputs : node.differentiable_inputs).size();
}

uint32_t count_inputs(const Hooked& self, const NodeAttrs& attrs) {
  const auto node = self.op.describe(attrs);
  if (self.order == kForwardOp) return node->inputs.size();
  return count_heads(*node, self.order) + node->saved.size();
}

// A tangent that will be refused stands for the gradient of every input of the backward operator,
// or that of a saved array would silently be zero.
uint32_t count_outputs(const Hooked& self, const NodeAttrs& attrs) {
  const auto node = self.op.describe(attrs);
  if (self.order == kForwardOp) return node->outputs.size();
  if (self.order == kBackwardOp) return node->differentiable_inputs.size();
  return node->differentiable_outputs.size() + !node->no_second_order.empty() * node->saved.size();
}

// An imperative call asks the operator that it named, even if the parser has moved it to another.
uint32_t count_outputs_of_either(const Operator& op, const NodeAttrs& attrs) {
  if (op.takes(attrs)) return op.describe(attrs)->outputs.size();
  return op.stock.outputs ? op.stock.outputs(attrs) : op.stock.op->num_outputs;
}

uint32_t count_visible_outputs(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->visible_outputs;
}

Names input_names(const Operator& op, const NodeAttrs& attrs) { return op.describe(attrs)->inputs; }

Names output_names(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->outputs;
}

bool contains(const Numbers& numbers, uint32_t number) {
  return std::count(numbers.begin(), numbers.end(), number);
}

Numbers mutated_inputs(const Hooked& self, const NodeAttrs& attrs) {
  const auto node = self.op.describe(attrs);
  if (self.order == kForwardOp) return node->auxiliary;
  Numbers result;
  for (size_t index = 0; index < node->saved.size(); ++index) {
    if (!contains(node->auxiliary, node->saved[index])) continue;
    result.push_back(count_heads(*node, self.order) + index);
  }
  return result;
}

template <class List>
List joined(List in, const List& out) {
  return in.insert(in.end(), out.begin(), out.end()), in;
}

bool infer_shape(const Operator& op, const NodeAttrs& attrs, ShapeVector* in, ShapeVector* out) {
  const auto all =
      Request(op.name).with("shapes", joined(*in, *out)).about(attrs.dict).ask<Shapes>();
  for (size_t index = 0; index < all->arrays.size(); ++index) {
    const size_t array = all->arrays[index];
    auto& shape = array < in->size() ? (*in)[array] : out->at(array - in->size());
    shape.assign(all->shapes[index].begin(), all->shapes[index].end());
  }
  return all->arrays.size() == in->size() + out->size();
}

bool infer_type(const Operator& op, const NodeAttrs& attrs, Ints* in, Ints* out) {
  const auto all =
      Request(op.name).with("dtypes", joined(*in, *out)).about(attrs.dict).ask<Dtypes>();
  out->assign(all->dtypes.begin() + in->size(), all->dtypes.end());
  in->assign(all->dtypes.begin(), all->dtypes.begin() + in->size());
  return in->front() != -1;
}

// MXNet makes sparse arrays dense around the call.
bool infer_storage(const Hooked& self, const NodeAttrs& attrs, int device, DispatchMode* mode,
                   Ints* in, Ints* out) {
  if (self.order == kTangentOp) {  // the first hook that runs only if the gradient is really taken
    const auto node = self.op.describe(attrs);
    if (!node->no_second_order.empty()) fail(self.op.name + ": " + node->no_second_order);
  }
  *mode = device == mshadow::cpu::kDevMask ? DispatchMode::kFComputeEx : DispatchMode::kFCompute;
  for (Ints* storages : {in, out}) {
    for (int& storage : *storages) {
      if (storage == mxnet::kUndefinedStorage) storage = mxnet::kDefaultStorage;
      if (storage != mxnet::kDefaultStorage) *mode = DispatchMode::kFComputeFallback;
    }
  }
  return true;
}

// A node that was parsed before the import is still stock's, whose CPU code would misread it.
bool refuse_leftover(const Operator& op, const NodeAttrs& attrs, int device, DispatchMode* mode,
                     Ints* in, Ints* out) {
  if (device == mshadow::cpu::kDevMask && op.takes(attrs)) {
    fail(op.name + " is part of a graph that was built before `import mxpool`; build it again");
  }
  return op.stock.infer_storage(attrs, device, mode, in, out);
}

// Only stock's GPU code needs any.
std::vector<mxnet::ResourceRequest> resources(const Hooked& self, const NodeAttrs& attrs,
                                              int device, DispatchMode) {
  const Resources& stock = self.op.stock.resources[self.order];
  if (device == mshadow::cpu::kDevMask || !stock) return {};
  return stock(attrs);
}

// MXNet asks for a call's kind just after making its state, and just before pushing it. It does
// not show a gradient's state, so that one's kind goes by its name.
thread_local bool last_state_is_eager = false;
const std::string kEagerPrefix = "mxpool eager ";

mxnet::ExecType execution_kind(const Hooked& self, const NodeAttrs& attrs) {
  const bool eager = self.order == kForwardOp ? is_imperative(attrs) && last_state_is_eager
                                              : attrs.name.rfind(kEagerPrefix, 0) == 0;
  run_next_push_eagerly(eager ? attrs.op : nullptr);
  return mxnet::ExecType::kSync;
}

// A graph's node plans every first-order pass, unless whoever compiled it knew which it needs.
int64_t graph_passes(const NodeAttrs& attrs) {
  const int64_t given = std::atoi(attrs.dict.get("__passes__").c_str());
  return given ? given : (1 << kTangent) - 1;
}

OpStatePtr create_state(const Operator& op, const NodeAttrs& attrs, mxnet::Context context,
                        const ShapeVector& shapes, const Ints& dtypes) {
  const bool imperative = is_imperative(attrs);
  Request use = Request(op.name).with_use(shapes, dtypes, context);
  const int64_t passes = imperative ? imperative_passes() : graph_passes(attrs);
  const auto plan = Request(use).with("passes", passes).about(attrs.dict).ask<Plan>();
  last_state_is_eager = plan->brief && imperative;
  State state{&op, op.describe(attrs), plan, last_state_is_eager, std::move(use)};
  if (plan->by_stock && op.stock.stateful_on_gpu[kForwardOp]) {
    state.stock = op.stock.create_state(state.signature->stock, context, shapes, dtypes);
  }
  return OpStatePtr::Create<State>(std::move(state));
}

// A gradient node depends on the node that it differentiates, which is how it gets that state.
Entries gradient(const Hooked& self, const nnvm::ObjectPtr& pointer, const Entries& incoming) {
  const Node& node = mirror(pointer);
  const auto signature = self.op.describe(node.attrs);
  const OpStatePtr* recorded = recorded_state(node);
  if (recorded && (!*recorded || recorded->get_state<State>().op != &self.op)) {
    fail(self.op.name + " was recorded before `import mxpool`; record it again");
  }
  State* const state = recorded ? &recorded->get_state<State>() : nullptr;
  const bool linear = signature->no_second_order.empty();
  if (state && self.order == kBackwardOp && linear && !state->second_order) {
    Request request = *state->use;
    state->second_order = request.with("passes", 1 << kTangent).about(node.attrs.dict).ask<Plan>();
  }

  const uint32_t count = node.inputs.size();
  Entries inputs;
  if (self.order == kForwardOp) {
    for (const uint32_t array : signature->differentiable_outputs) {
      inputs.push_back(incoming.at(array - count));
    }
    for (const uint32_t array : signature->saved) {
      inputs.push_back(array < count ? node.inputs[array]
                                     : nnvm::NodeEntry(pointer, array - count, 0));
    }
  } else {  // the two gradient operators are each other's transpose, on the same saved arrays
    inputs = incoming;
    inputs.insert(inputs.end(), node.inputs.end() - signature->saved.size(), node.inputs.end());
  }
  const nnvm::Op& op = *self.op.registered[self.order == kBackwardOp ? kTangentOp : kBackwardOp];
  const std::string name =
      (state && state->eager ? kEagerPrefix : "") + node.attrs.name + "_backward";
  const auto made = make_node(op.name.c_str(), name, &inputs, &node.attrs.dict, &pointer);

  Entries result;
  for (uint32_t input = 0, output = 0; input < count; ++input) {
    const bool forward = self.order == kForwardOp;
    if (forward ? contains(signature->differentiable_inputs, input)
                : input < count_heads(*signature, self.order) || !linear) {
      result.emplace_back(made, output++, 0);
    } else if (forward && contains(signature->auxiliary, input)) {
      result.emplace_back(make_node("_NoGradient", "NoGradient", nullptr, nullptr, nullptr));
    } else {
      const Entries like{node.inputs[input]};
      const std::string zero = name + "_zero" + std::to_string(input);
      result.emplace_back(make_node("zeros_like", zero, &like, nullptr, &pointer));
    }
  }
  return result;
}

nnvm::ObjectPtr quantize(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->quantizable ? op.stock.quantize(attrs) : not_quantized(attrs);
}

void compute_on_cpu(const Hooked& self, const OpStatePtr& state, const OpContext& context,
                    const Arrays& inputs, const Requests& requests, const Arrays& outputs) {
  run_on_cpu(self, state.get_state<State>(), context.is_train, inputs, requests, outputs);
}

// For the dense copies of sparse arrays.
void compute_on_blobs(const Hooked& self, const OpStatePtr& state, const OpContext& context,
                      const Blobs& inputs, const Requests& requests, const Blobs& outputs) {
  const auto arrays = [](const Blobs& blobs) {
    Arrays result;
    for (const auto& blob : blobs) result.emplace_back(blob, 0);
    return result;
  };
  compute_on_cpu(self, state, context, arrays(inputs), requests, arrays(outputs));
}

void compute_on_gpu(const Hooked& self, const OpStatePtr& state, const OpContext& context,
                    const Blobs& inputs, const Requests& requests, const Blobs& outputs) {
  run_on_gpu(self, state.get_state<State>(), context, inputs, requests, outputs);
}

std::string gradient_name(const std::string& name) {
  return (name[0] == '_' ? "_backward" : "_backward_") + name;
}

Operator::Stock stock_hooks(const std::string& name, const std::string& gradient) {
  nnvm::Op &forward = op_named(name), &backward = op_named(gradient);
  Operator::Stock stock{&forward, member<Parse>(forward.attr_parser),
                        get_attribute<InferStorage>(forward, "FInferStorageType"),
                        get_attribute<Quantize>(forward, "FQuantizedOp"),
                        member<Count>(forward.get_num_outputs)};
  for (const Order order : {kForwardOp, kBackwardOp}) {
    const nnvm::Op& op = order == kForwardOp ? forward : backward;
    stock.resources[order] = get_attribute<Resources>(op, "FResourceRequest");
    stock.on_gpu[order] = get_attribute<Compute<NodeAttrs, Blobs>>(op, "FCompute<gpu>");
    stock.stateful_on_gpu[order] =
        get_attribute<Compute<OpStatePtr, Blobs>>(op, "FStatefulCompute<gpu>");
  }
  stock.create_state = get_attribute<CreateState>(forward, "FCreateOpState");
  return stock;
}

// What the operator and its two gradients have in common.
void install_order(nnvm::Op& target, const Hooked& self) {
  for (const char* name : {"FCompute<cpu>", "FCompute<gpu>", "FComputeEx<cpu>", "FInplaceOption",
                           "FResourceRequest"}) {
    set_attribute(target, name, AnyFunction());
  }
  member<Parse>(target.attr_parser) = hook(parse, self);
  member<Count>(target.get_num_inputs) = hook(count_inputs, self);
  member<Count>(target.get_num_outputs) = hook(count_outputs, self);
  set_attribute(target, "FMutateInputs", hook(mutated_inputs, self));
  set_attribute(target, "FInferStorageType", hook(infer_storage, self));
  set_attribute(target, "FResourceRequestEx", hook(resources, self));
  set_attribute(target, "FExecType", hook(execution_kind, self));
  set_attribute(target, "FGradient", hook(gradient, self));
  set_attribute(target, "FStatefulComputeEx<cpu>", hook(compute_on_cpu, self));
  set_attribute(target, "FStatefulCompute<cpu>", hook(compute_on_blobs, self));
  set_attribute(target, "FStatefulCompute<gpu>", hook(compute_on_gpu, self));
  set_attribute(target, "TIsMKLDNN", true);
  set_attribute(target, "TIsBackward", self.order != kForwardOp);
  set_attribute(target, "TIsLayerOpBackward", self.order != kForwardOp);
}

}  // namespace

// Takes over the operator of this name, or adds it. Both lists are null-terminated. `arguments` has
// the name, type and description of each, and `only_where` an attribute and its values, if any.
// `stock_gradient` is empty unless stock's gradient operator has an irregular name.
MXPOOL_EXPORT const Operator* mxpool_install(Planner python, const char* name, const char* doc,
                                             const char* const* arguments,
                                             const char* const* only_where,
                                             const char* stock_gradient) {
  planner = python;
  Operator& op = *new Operator{name};
  op.stock = stock_hooks(name, *stock_gradient ? stock_gradient : gradient_name(name));
  if (*only_where) {
    op.key = *only_where;
    while (*++only_where) op.values.push_back(*only_where);
  }
  std::string registered = (op.key.empty() ? "" : "_mxpool_") + op.name;
  nnvm::Op& forward = op_named(registered);
  for (const Order order : {kForwardOp, kBackwardOp, kTangentOp}) {
    op.registered[order] = &op_named(registered);
    install_order(op_named(registered), *new Hooked{op, order});
    registered = gradient_name(registered);
  }
  forward.name = name;
  forward.description = doc;
  forward.arguments.clear();
  for (; *arguments; arguments += 3) forward.add_argument(arguments[0], arguments[1], arguments[2]);
  set_attribute(forward, "FNumVisibleOutputs", hook(count_visible_outputs, op));
  set_attribute(forward, "FListInputNames", hook(input_names, op));
  set_attribute(forward, "FListOutputNames", hook(output_names, op));
  set_attribute(forward, "FInferShape", hook(infer_shape, op));
  set_attribute(forward, "FInferType", hook(infer_type, op));
  set_attribute(forward, "FCreateOpState", hook(create_state, op));
  if (!op.key.empty()) {
    member<Parse>(op_named(name).attr_parser) = member<Parse>(forward.attr_parser);
    member<Count>(op_named(name).get_num_outputs) = hook(count_outputs_of_either, op);
    if (op.stock.infer_storage) {
      set_attribute(op_named(name), "FInferStorageType", hook(refuse_leftover, op));
    }
  } else if (op.stock.quantize) {
    set_attribute(forward, "FQuantizedOp", hook(quantize, op));
  }
  return &op;
}

MXPOOL_EXPORT int mxpool_threads() { return team_size(); }

}  // namespace mxpool
