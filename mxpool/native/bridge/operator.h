// An operator that mxpool has taken over or added, and the state of one use of it.
#pragma once

#include <optional>
#include <thread>

#include "buffers.h"
#include "protocol.h"

namespace mxpool {

// MXNet knows each of mxpool's operators as three: itself, its gradient, and that one's gradient.
enum Order { kForwardOp, kBackwardOp, kTangentOp, kOrders };

struct Operator {
  std::string name;
  const nnvm::Op* registered[kOrders];
  // If it takes over only some of stock's nodes: the attribute, and the values, that mark them.
  std::string key;
  Names values;

  // The hooks of stock's operator of this name, and of its gradient. Null for a new operator.
  struct Stock {
    const nnvm::Op* op;
    Parse parse;
    InferStorage infer_storage;
    Quantize quantize;
    Count outputs;
    Resources resources[kOrders];
    Compute<NodeAttrs, Blobs> on_gpu[kOrders];
    // Instead of on_gpu, for an operator that keeps a state.
    CreateState create_state;
    Compute<mxnet::OpStatePtr, Blobs> stateful_on_gpu[kOrders];
  } stock;

  bool takes(const NodeAttrs& attrs) const;
  std::shared_ptr<const Signature> describe(const NodeAttrs& attrs) const;
};

// What a hook is bound to.
struct Hooked {
  const Operator& op;
  Order order;
};

// Made on the caller's thread, and handed by MXNet to the forward pass and to its gradients.
struct State {
  const Operator* op;  // first, to tell it from the state that stock's operator left on a tape
  std::shared_ptr<const Signature> signature;
  std::shared_ptr<const Plan> plan;
  bool eager;                                // whether its passes may run on the caller's thread
  std::optional<Request> use;                // the plan's request, before its passes
  mxnet::OpStatePtr stock;                   // if stock's GPU code runs, and keeps a state
  std::shared_ptr<const Plan> second_order;  // planned when a backward pass is recorded
  // Of the last forward pass. Its hidden outputs are in that format.
  Pass pass = kInfer;
  Format format;
  std::thread::id caller = std::this_thread::get_id();
};

// The passes that an imperative call needs in this thread's autograd mode, as a bit for each.
int64_t imperative_passes();

// These run on engine threads, and never call Python.
void run_on_cpu(const Hooked&, State&, bool train, const Arrays& inputs, const Requests&,
                const Arrays& outputs);
void run_on_gpu(const Hooked&, State&, const mxnet::OpContext&, const Blobs& inputs,
                const Requests&, const Blobs& outputs);

}  // namespace mxpool
