// One operator that mxpool has taken over or added, and the state of one use of it.
#pragma once

#include <thread>

#include "answers.h"
#include "buffers.h"

namespace mxpool {

using Blobs = std::vector<mxnet::TBlob>;
using Arrays = std::vector<mxnet::NDArray>;
using Requests = std::vector<mxnet::OpReqType>;
using StockCompute = Function<void(const NodeAttrs&, const mxnet::OpContext&, const Blobs&,
                                   const Requests&, const Blobs&)>;
using Count = Function<uint32_t(const NodeAttrs&)>;
using mxnet::DispatchMode;
using mxnet::ShapeVector;
using Entries = std::vector<nnvm::NodeEntry>;
using Ints = std::vector<int>;
using Names = std::vector<std::string>;

// The storage inference of an operator that takes only dense arrays.
bool dispatch_dense(int device, DispatchMode* mode, Ints* in, Ints* out);
// `arguments` is null-terminated, and has the name, the type and the description of each.
void document(nnvm::Op& op, const char* doc, const char* const* arguments);
nnvm::ObjectPtr not_quantized(const NodeAttrs& attrs);
Arrays as_arrays(const Blobs& blobs);

struct Operator {
  std::string name, backward_name, tangent_name;
  // x, and then the argmax if it is an input. Otherwise the argmax is the second output, if any.
  std::vector<std::string> input_names;

  // Stock's own hooks. Null for a new operator.
  struct Stock {
    Function<void(NodeAttrs*)> parse;
    Function<nnvm::ObjectPtr(const NodeAttrs&)> quantize;
    Count outputs, backward_inputs;
    StockCompute gpu_forward, gpu_backward;
  } stock;

  std::shared_ptr<const Description> describe(const NodeAttrs& attrs) const;
};

// Made on the caller's thread, and handed by MXNet to the forward pass and to its gradients.
struct State {
  std::shared_ptr<const Description> node;
  std::string use;  // its shapes, dtypes and device, as Python is told them
  std::shared_ptr<const Plan> plan;
  std::shared_ptr<const Plan> second_order;  // planned when a backward pass is recorded
  bool eager;                                // whether its passes may run on the caller's thread
  Format format;  // of the last forward pass, which the argmax is stored in
  std::thread::id caller = std::this_thread::get_id();
};

// The compute hooks. They run on engine threads, and never call Python.
struct Computation {
  const Operator& op;
  Pass pass;  // kTrain stands for both forward passes
};

// The position of a saved array among a gradient's inputs, which start with dy.
size_t position(const Description& node, int array);
void check_arity(const Computation&, const Description& node, size_t inputs, size_t outputs);
bool wants_nothing(const Requests&);
const Plan& plan_for(const Computation&, const State&);
// A forward pass is kInfer unless its argmax is wanted.
Pass pass_for(const Computation&, const State&, const Requests&);

void compute(const Computation&, State&, const Arrays& inputs, const Requests&,
             const Arrays& outputs);
void compute_on_cpu(const Computation&, const mxnet::OpStatePtr&, const mxnet::OpContext&,
                    const Arrays& inputs, const Requests&, const Arrays& outputs);
// For sparse inputs, which MXNet first makes dense.
void compute_on_cpu_blobs(const Computation&, const mxnet::OpStatePtr&, const mxnet::OpContext&,
                          const Blobs& inputs, const Requests&, const Blobs& outputs);
void compute_on_gpu(const Computation&, const mxnet::OpStatePtr&, const mxnet::OpContext&,
                    const Blobs& inputs, const Requests&, const Blobs& outputs);

}  // namespace mxpool
