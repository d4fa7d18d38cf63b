// Runs a plan on an engine thread.
#include <algorithm>

#include "operator.h"

namespace mxpool {
namespace {

using mxnet::kAddTo;
using mxnet::kNullOp;

// The position of a saved array among a gradient's inputs, which start with dy.
size_t position(const Description& node, int array) {
  return 1 + __builtin_popcountll(node.saved & ((1 << array) - 1));
}

void check_arity(const Computation& self, const Description& node, size_t inputs, size_t outputs) {
  if (self.pass == kTrain ? outputs == node.output_names.size()
                          : inputs == position(node, kArrays)) {
    return;
  }
  fail(self.op.name + " is part of a graph that was built before `import mxpool`; build it again");
}

void run(const Launch& launch, Call* call, bool alone) {
  call->job = launch.job.data();
  call->threads = std::min<int64_t>(launch.max_threads, recommended_threads(openmp(), true));
  if (alone) call->threads = 1;
  if (call->threads == 1) return launch.entry(call);
#pragma omp parallel num_threads(call->threads)
  launch.entry(call);
}

void compute(const Computation& self, State& state, const Arrays& inputs, const Requests& requests,
             const Arrays& outputs) {
  const Description& node = *state.node;
  const Plan& plan =
      self.pass == kTangent && state.second_order ? *state.second_order : *state.plan;
  check_arity(self, node, inputs.size(), outputs.size());
  const auto unwanted = [](mxnet::OpReqType request) { return request == kNullOp; };
  if (plan.launches.empty() || std::all_of(requests.begin(), requests.end(), unwanted)) return;

  Pass pass = self.pass;
  const bool forward = pass == kTrain, add = requests[0] == kAddTo;
  if (forward) {
    const bool has_argmax =
        outputs.size() > 1 && (node.visible_outputs > 1 || requests[1] != kNullOp);
    if (!has_argmax || !plan.find(kTrain, 0, add)) pass = kInfer;
    state.format = format_of(inputs[0]);
    if (!plan.find(pass, state.format.inner, add)) state.format = {};
  }
  const Launch* launch = plan.find(pass, state.format.inner, add);
  if (launch == nullptr) fail(self.op.name + " has no gradient for this dtype");

  Buffers buffers(state.format);
  Buffers plain({});  // the argmax is ours alone, or else the plan has no other format
  const auto write = [&](Buffers& to, size_t index) {
    const auto aliases = [&](const mxnet::NDArray& in) { return in.var() == outputs[index].var(); };
    const bool aliased = std::any_of(inputs.begin(), inputs.end(), aliases);
    return requests[index] == kNullOp ? to.discard(outputs[index])
                                      : to.write(outputs[index], index == 0 && add, aliased);
  };
  Call call{};
  call.add = add;
  call.source = buffers.read(inputs[0]);
  if (forward && inputs.size() > 1) call.forward[kArgmax] = plain.read(inputs[1]);
  if (forward && outputs.size() > 1 && (pass == kTrain || node.visible_outputs > 1)) {
    call.forward[kArgmax] = write(plain, 1);
  }
  for (int array = 0; !forward && array < kArrays; ++array) {
    if (!(node.needed >> array & 1)) continue;
    call.forward[array] = (array == kArgmax ? plain : buffers).read(inputs[position(node, array)]);
  }
  call.result = write(buffers, 0);
  // A second team, on the caller's thread, would make libgomp stop spinning in MXNet's.
  run(*launch, &call, state.eager && std::this_thread::get_id() == state.caller);
  buffers.finish();
  plain.finish();
  if (call.status != 0) fail(self.op.name + ": " + plan.failure);
}

}  // namespace

void compute_on_cpu(const Computation& self, const mxnet::OpStatePtr& handle,
                    const mxnet::OpContext& context, const Arrays& inputs, const Requests& requests,
                    const Arrays& outputs) {
  State& state = handle.get_state<State>();
  compute(self, state, inputs, requests, outputs);
  if (state.eager) context.async_on_complete();  // frees the arguments
}

void compute_on_cpu_blobs(const Computation& self, const mxnet::OpStatePtr& handle,
                          const mxnet::OpContext& context, const Blobs& inputs,
                          const Requests& requests, const Blobs& outputs) {
  const auto wrap = [](const Blobs& blobs) {
    Arrays arrays;
    for (const auto& blob : blobs) arrays.emplace_back(blob, 0);
    return arrays;
  };
  compute_on_cpu(self, handle, context, wrap(inputs), requests, wrap(outputs));
}

// Stock's code checks stock's own numbers of arrays, and ignores the extra ones that it asks for.
void compute_on_gpu(const Computation& self, const mxnet::OpStatePtr& handle,
                    const mxnet::OpContext& context, const Blobs& inputs, const Requests& requests,
                    const Blobs& outputs) {
  const Description& node = *handle.get_state<State>().node;
  const Operator::Stock& stock = self.op.stock;
  check_arity(self, node, inputs.size(), outputs.size());
  if (outputs[0].Size() == 0) return;
  if (self.pass == kTangent) fail(self.op.name + " has no second-order gradient on a GPU");
  const size_t count = stock.outputs ? stock.outputs(node.stock) : 1;
  if (self.pass == kTrain) {
    return stock.gpu_forward(node.stock, context, inputs, Requests(count, requests[0]),
                             Blobs(count, outputs[0]));
  }
  Blobs given(stock.backward_inputs ? count : 1, inputs[0]);
  if (stock.backward_inputs) {  // a gradient per output, x, and the outputs
    given.push_back(inputs[position(node, kX)]);
    given.insert(given.end(), count, inputs[position(node, kY)]);
  }
  stock.gpu_backward(node.stock, context, given, requests, outputs);
}

}  // namespace mxpool
