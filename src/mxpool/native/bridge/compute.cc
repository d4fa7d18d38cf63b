// Runs a plan on an engine thread.
#include <algorithm>

#include "operator.h"

namespace mxpool {

using mxnet::kAddTo;
using mxnet::kNullOp;

void compute(const Computation& self, State& state, const Arrays& inputs, const Requests& requests,
             const Arrays& outputs) {
  const Description& node = *state.node;
  const Plan& plan = plan_for(self, state);
  check_arity(self, node, inputs.size(), outputs.size());
  if (plan.launches.empty() || wants_nothing(requests)) return;

  const Pass pass = pass_for(self, state, requests);
  const bool forward = self.pass == kTrain, add = requests[0] == kAddTo;
  if (forward) {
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
  const bool alone = state.eager && std::this_thread::get_id() == state.caller;
  launch->run(&call, alone ? 1 : recommended_threads(openmp(), true));
  buffers.finish();
  plain.finish();
  if (call.status != 0) fail(self.op.name + ": " + launch->failure);
}

Arrays as_arrays(const Blobs& blobs) {
  Arrays arrays;
  for (const auto& blob : blobs) arrays.emplace_back(blob, 0);
  return arrays;
}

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

bool wants_nothing(const Requests& requests) {
  return std::all_of(requests.begin(), requests.end(), [](auto each) { return each == kNullOp; });
}

const Plan& plan_for(const Computation& self, const State& state) {
  return self.pass == kTangent && state.second_order ? *state.second_order : *state.plan;
}

Pass pass_for(const Computation& self, const State& state, const Requests& requests) {
  if (self.pass != kTrain) return self.pass;
  const bool has_argmax = state.node->output_names.size() > 1 &&
                          (state.node->visible_outputs > 1 || requests[1] != kNullOp);
  return has_argmax && state.plan->find(kTrain, 0, requests[0] == kAddTo) ? kTrain : kInfer;
}

void compute_on_cpu(const Computation& self, const mxnet::OpStatePtr& handle,
                    const mxnet::OpContext&, const Arrays& inputs, const Requests& requests,
                    const Arrays& outputs) {
  compute(self, handle.get_state<State>(), inputs, requests, outputs);
}

void compute_on_cpu_blobs(const Computation& self, const mxnet::OpStatePtr& handle,
                          const mxnet::OpContext& context, const Blobs& inputs,
                          const Requests& requests, const Blobs& outputs) {
  compute_on_cpu(self, handle, context, as_arrays(inputs), requests, as_arrays(outputs));
}

}  // namespace mxpool
