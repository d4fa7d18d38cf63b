// The hooks that MXNet calls while it builds a graph, and their installation.
#include <map>

#include "operator.h"

namespace mxpool {

std::shared_ptr<const Description> Operator::describe(const NodeAttrs& attrs) const {
  auto node = ask<Description>(name, attrs.dict);
  node->parse_with(stock.parse, attrs.op);
  return node;
}

bool dispatch_dense(int device, DispatchMode* mode, Ints* in, Ints* out) {
  *mode = device == mshadow::cpu::kDevMask ? DispatchMode::kFComputeEx : DispatchMode::kFCompute;
  for (Ints* storages : {in, out}) {
    for (int& storage : *storages) {
      if (storage == mxnet::kUndefinedStorage) storage = mxnet::kDefaultStorage;
      if (storage != mxnet::kDefaultStorage) *mode = DispatchMode::kFComputeFallback;
    }
  }
  return true;
}

void document(nnvm::Op& op, const char* doc, const char* const* arguments) {
  op.description = doc;
  op.arguments.clear();
  for (; *arguments; arguments += 3) op.add_argument(arguments[0], arguments[1], arguments[2]);
}

// A node with no operator tells the quantization pass to leave this one in floating point.
nnvm::ObjectPtr not_quantized(const NodeAttrs& attrs) {
  nnvm::ObjectPtr nothing = make_node("_copy", attrs.name, nullptr, nullptr, nullptr);
  mirror(nothing).attrs.op = nullptr;
  return nothing;
}

namespace {

// Waking an engine thread takes longer than a brief plan does. The engine runs "asynchronous" work
// on the caller's thread if its inputs are ready, and queues it as usual if they are not. An
// operator that declares itself so must report its own end, which frees a closure that MXNet goes
// on to use. So it is declared synchronous, and only its push is relabelled.
// MXNet asks for a call's kind just after making its state, and just before pushing it. A
// gradient's kind goes by its name.
thread_local bool last_state_is_eager = false;
thread_local const char* next_eager_push = nullptr;
const std::string kEagerPrefix = "mxpool eager ";

mxnet::ExecType execution_kind(const Computation& self, const NodeAttrs& attrs) {
  const std::string& name = attrs.name;
  const bool eager = self.pass == kTrain ? is_imperative(attrs) && last_state_is_eager
                                         : name.compare(0, kEagerPrefix.size(), kEagerPrefix) == 0;
  next_eager_push = eager ? attrs.op->name.c_str() : nullptr;
  return mxnet::ExecType::kSync;
}

void push_eagerly(void* engine, void* function, mxnet::Context context, const void* reads,
                  const void* writes, mxnet::FnProperty property, int priority, const char* name) {
  if (name && name == std::exchange(next_eager_push, nullptr)) property = mxnet::FnProperty::kAsync;
  push_sync(engine, function, context, reads, writes, property, priority, name);
}

void parse(const Operator& op, NodeAttrs* attrs) {
  attrs->parsed = op.describe(*attrs)->stock.parsed;
}

uint32_t count_outputs(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->output_names.size();
}

uint32_t count_visible_outputs(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->visible_outputs;
}

uint32_t count_gradient_inputs(const Operator& op, const NodeAttrs& attrs) {
  return 1 + __builtin_popcountll(op.describe(attrs)->saved);
}

Names input_names(const Operator& op, const NodeAttrs&) { return op.input_names; }

Names output_names(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->output_names;
}

bool infer_shape(const Operator& op, const NodeAttrs& attrs, ShapeVector* in, ShapeVector* out) {
  if (!mxnet::ndim_is_known(in->front())) return false;
  for (auto& shape : *in) {
    if (!mxnet::ndim_is_known(shape)) shape = in->front();
  }
  std::fill(out->begin(), out->end(), ask<OutputShape>(op.name, attrs.dict, to_text(*in))->shape);
  return true;
}

bool infer_type(const Operator& op, const NodeAttrs& attrs, Ints* in, Ints* out) {
  if (in->front() == -1) in->front() = out->front();
  out->front() = in->front();
  if (in->size() > 1 && in->back() == -1) in->back() = op.describe(attrs)->argmax_dtype;
  if (out->size() > 1) out->back() = op.describe(attrs)->argmax_dtype;
  return in->front() != -1;
}

bool infer_storage(const Computation& self, const NodeAttrs& attrs, int device, DispatchMode* mode,
                   Ints* in, Ints* out) {
  // The first hook that runs only if a second-order gradient is really taken.
  if (self.pass == kTangent && !self.op.describe(attrs)->twice_differentiable) {
    fail(self.op.name + ": only max, avg and sum pooling have second-order gradients");
  }
  return dispatch_dense(device, mode, in, out);
}

mxnet::OpStatePtr create_state(const Operator& op, const NodeAttrs& attrs, mxnet::Context context,
                               const ShapeVector& shapes, const Ints& dtypes) {
  std::string use = to_text(shapes, dtypes, context);
  const auto plan = ask<Plan>(op.name, attrs.dict, purpose(attrs) + (';' + use));
  last_state_is_eager = plan->brief && is_imperative(attrs);
  return mxnet::OpStatePtr::Create<State>(
      State{op.describe(attrs), std::move(use), plan, nullptr, last_state_is_eager, {}});
}

// A gradient node depends on the node that it differentiates, which is how it gets that state.
Entries gradient(const Computation& self, const nnvm::ObjectPtr& pointer, const Entries& incoming) {
  const Node& node = mirror(pointer);
  const mxnet::OpStatePtr* state = recorded_state(node);
  if (state && !*state)
    fail(self.op.name + " was recorded before `import mxpool`; record it again");
  const bool eager = state && state->get_state<State>().eager;
  if (state && self.pass == kBackward && !state->get_state<State>().second_order) {
    State& recorded = state->get_state<State>();
    recorded.second_order =
        ask<Plan>(self.op.name, node.attrs.dict, "second order;" + recorded.use);
  }
  Entries inputs{incoming[0]};
  if (self.pass == kTrain) {
    const Entries arrays{node.inputs[0],
                         {pointer, 0, 0},
                         node.inputs.size() > 1 ? node.inputs[1] : nnvm::NodeEntry(pointer, 1, 0)};
    const int64_t saved = self.op.describe(node.attrs)->saved;
    for (int array = 0; array < kArrays; ++array) {
      if (saved >> array & 1) inputs.push_back(arrays[array]);
    }
  } else {  // the two gradient operators are linear, and each other's transpose
    inputs.insert(inputs.end(), node.inputs.begin() + 1, node.inputs.end());
  }
  const std::string& op = self.pass == kBackward ? self.op.tangent_name : self.op.backward_name;
  const std::string name = (eager ? kEagerPrefix : "") + node.attrs.name + "_backward";
  Entries result{nnvm::NodeEntry(make_node(op.c_str(), name, &inputs, &node.attrs.dict, &pointer))};
  for (size_t index = 1; index < node.inputs.size(); ++index) {
    const Entries like{node.inputs[index]};
    const std::string zero = name + "_zero" + std::to_string(index);
    result.emplace_back(make_node("zeros_like", zero, &like, nullptr, &pointer));
  }
  return result;
}

nnvm::ObjectPtr quantize(const Operator& op, const NodeAttrs& attrs) {
  return op.describe(attrs)->quantizable ? op.stock.quantize(attrs) : not_quantized(attrs);
}

// What the forward operator and its two gradient operators have in common.
void install_pass(nnvm::Op& target, const Operator& op, Pass pass) {
  const Computation& self = *new Computation{op, pass};
  for (const char* name : {"FCompute<cpu>", "FCompute<gpu>", "FComputeEx<cpu>", "FInplaceOption",
                           "FResourceRequest"}) {
    set_attribute(target, name, AnyFunction());
  }
  replace(target.attr_parser, hook(parse, op));
  set_attribute(target, "FInferStorageType", hook(infer_storage, self));
  set_attribute(target, "FExecType", hook(execution_kind, self));
  set_attribute(target, "FGradient", hook(gradient, self));
  set_attribute(target, "FStatefulComputeEx<cpu>", hook(compute_on_cpu, self));
  set_attribute(target, "FStatefulCompute<cpu>", hook(compute_on_cpu_blobs, self));
  set_attribute(target, "FStatefulCompute<gpu>", hook(compute_on_gpu, self));
  set_attribute(target, "TIsMKLDNN", true);
  if (pass == kTrain) return;
  replace(target.get_num_inputs, hook(count_gradient_inputs, op));
  set_attribute(target, "TIsBackward", true);
  set_attribute(target, "TIsLayerOpBackward", true);
}

}  // namespace
}  // namespace mxpool

// Takes over the operator of this name, or adds it. The first `inputs` arguments are arrays.
MXPOOL_EXPORT const mxpool::Operator* mxpool_install(mxpool::Oracle python, const char* name,
                                                     const char* backward_name, const char* doc,
                                                     int inputs, const char* const* arguments) {
  using namespace mxpool;
  oracle = python;
  override_method(per_device_engine_vtable, push_sync, push_eagerly);
  override_method(pooled_engine_vtable, push_sync, push_eagerly);
  static std::map<std::string, const Operator*> installed;
  if (installed.count(name)) return installed[name];  // our own hooks would pass for stock's
  Operator& op =
      *new Operator{name, backward_name, std::string("_backward") + backward_name, {}, {}};
  nnvm::Op& forward = register_or_get(op_registry(), op.name);
  nnvm::Op& backward = register_or_get(op_registry(), op.backward_name);
  op.stock = {member<void(NodeAttrs*)>(forward.attr_parser),
              get_attribute<decltype(op.stock.quantize)>(forward, "FQuantizedOp"),
              member<uint32_t(const NodeAttrs&)>(forward.get_num_outputs),
              member<uint32_t(const NodeAttrs&)>(backward.get_num_inputs),
              get_attribute<StockCompute>(forward, "FCompute<gpu>"),
              get_attribute<StockCompute>(backward, "FCompute<gpu>")};

  document(forward, doc, arguments);
  for (int index = 0; index < inputs; ++index)
    op.input_names.push_back(forward.arguments[index].name);
  forward.num_inputs = inputs;

  install_pass(forward, op, kTrain);
  install_pass(backward, op, kBackward);
  install_pass(register_or_get(op_registry(), op.tangent_name), op, kTangent);
  replace(forward.get_num_outputs, hook(count_outputs, op));
  set_attribute(forward, "FNumVisibleOutputs", hook(count_visible_outputs, op));
  set_attribute(forward, "FListInputNames", hook(input_names, op));
  set_attribute(forward, "FListOutputNames", hook(output_names, op));
  set_attribute(forward, "FInferShape", hook(infer_shape, op));
  set_attribute(forward, "FInferType", hook(infer_type, op));
  set_attribute(forward, "FCreateOpState", hook(create_state, op));
  if (op.stock.quantize) set_attribute(forward, "FQuantizedOp", hook(quantize, op));
  return installed[name] = &op;
}

// The size of the team that an operator gets.
MXPOOL_EXPORT int mxpool_threads() { return mxpool::recommended_threads(mxpool::openmp(), true); }
