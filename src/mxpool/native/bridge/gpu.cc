// Runs a plan on a GPU worker's stream. The engine has selected the device, and does the waiting.
#include "operator.h"

namespace mxpool {
namespace {

using mxnet::kAddTo;
using mxnet::kNullOp;

constexpr uintptr_t kVectorBytes = 16;

bool overlap(const mxnet::TBlob& a, const mxnet::TBlob& b) {
  const auto begin = [](const mxnet::TBlob& blob) { return static_cast<char*>(blob.dptr_); };
  const auto end = [&](const mxnet::TBlob& blob) {
    return begin(blob) + blob.Size() * mshadow::mshadow_sizeof(blob.type_flag_);
  };
  return begin(a) < end(b) && begin(b) < end(a);
}

void launch(const Computation& self, const State& state, const mxnet::OpContext& context,
            const Blobs& inputs, const Requests& requests, const Blobs& outputs) {
  const Description& node = *state.node;
  const Pass pass = pass_for(self, state, requests);
  uintptr_t addresses = 0;
  const auto take = [&](const mxnet::TBlob& blob) {
    addresses |= reinterpret_cast<uintptr_t>(blob.dptr_);
    return blob.dptr_;
  };
  const auto output = [&](size_t index) -> void* {
    if (requests[index] == kNullOp) return nullptr;
    for (const auto& input : inputs) {
      if (overlap(input, outputs[index])) {
        fail(self.op.name + ": out shares memory with an input, but must not on a GPU");
      }
    }
    return take(outputs[index]);
  };

  Call call{};
  call.stream = *static_cast<void**>(context.run_ctx.stream);  // mshadow::Stream<gpu>'s first word
  call.add = requests[0] == kAddTo;
  call.source = take(inputs[0]);
  call.result = output(0);
  if (self.pass == kTrain) {
    if (inputs.size() > 1) call.forward[kArgmax] = take(inputs[1]);
    if (outputs.size() > 1) call.forward[kArgmax] = output(1);
  }
  for (int array = 0; self.pass != kTrain && array < kArrays; ++array) {
    if (node.needed >> array & 1) call.forward[array] = take(inputs[position(node, array)]);
  }

  const Plan& plan = plan_for(self, state);
  const Launch* found =
      addresses % kVectorBytes ? nullptr : plan.find(pass, kVectorBytes, call.add);
  if (found == nullptr) found = plan.find(pass, 0, call.add);
  if (found == nullptr) fail(self.op.name + " has no gradient for this dtype");
  found->run(&call, 1);
  if (call.status != 0) {
    fail(self.op.name + ": " + found->failure + " (status " + std::to_string(call.status) + ")");
  }
}

// Stock's code checks stock's own numbers of arrays, and ignores the extra ones that it asks for.
void delegate(const Computation& self, const Description& node, const mxnet::OpContext& context,
              const Blobs& inputs, const Requests& requests, const Blobs& outputs) {
  const Operator::Stock& stock = self.op.stock;
  if (self.pass == kTangent) {
    fail(self.op.name + ": second-order gradients on a GPU need CuPy; install mxpool[cu112]");
  }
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

}  // namespace

void compute_on_gpu(const Computation& self, const mxnet::OpStatePtr& handle,
                    const mxnet::OpContext& context, const Blobs& inputs, const Requests& requests,
                    const Blobs& outputs) {
  const State& state = handle.get_state<State>();
  check_arity(self, *state.node, inputs.size(), outputs.size());
  if (outputs[0].Size() == 0 || wants_nothing(requests)) return;
  if (state.plan->launches.empty()) {
    return delegate(self, *state.node, context, inputs, requests, outputs);
  }
  launch(self, state, context, inputs, requests, outputs);
}

}  // namespace mxpool
