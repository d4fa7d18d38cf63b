// An imperative call. MXNet's dispatch takes longer than a kernel does on a small array, so the
// usual call, on a dense array on the CPU with no tape recording, is pushed to the engine from
// here.
#include <nnvm/c_api.h>

#include "operator.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

struct Work {
  const Operator& op;
  State state;
  bool train;
  Arrays inputs, outputs;
  Requests requests;
};

void run(void*, void* pointer) {
  Work& work = *static_cast<Work*>(pointer);
  run_on_cpu({work.op, kForwardOp}, work.state, work.train, work.inputs, work.requests,
             work.outputs);
}

// Null if the call is not the usual one.
NDArray* push(const Keywords& keywords, const NDArray& data) {
  const int64_t passes = imperative_passes();
  const bool train = passes == 1 << kTrain;
  if ((passes != 1 << kInfer && !train) || data.is_none() ||
      data.storage_type() != mxnet::kDefaultStorage ||
      data.ctx().dev_type != mxnet::Context::kCPU || !mxnet::shape_is_known(data.shape()) ||
      data.shape().Size() == 0) {
    return nullptr;
  }
  mxnet::Context context = data.ctx();
  Request request(keywords.op->name);
  request.with_use({data.shape()}, {data.dtype()}, context).with("passes", passes).about({});
  for (int index = 0; index < keywords.count; ++index) {
    request.attribute(keywords.keys[index], keywords.values[index]);
  }
  const auto call = request.ask<DirectCall>();
  if (!call->possible) return nullptr;

  const mxnet::TShape shape(call->shape.begin(), call->shape.end());
  auto result = std::make_unique<NDArray>(shape, context, true, call->dtype);
  const size_t outputs = call->signature.outputs.size();
  State state{keywords.op, {call, &call->signature}, {call, &call->plan}, call->plan.brief};
  Work* work = new Work{*keywords.op,    std::move(state), train,
                        Arrays(1, data), Arrays(outputs),  Requests(outputs, mxnet::kNullOp)};
  work->outputs[0] = *result, work->requests[0] = mxnet::kWriteTo;
  auto reads = data.var(), writes = result->var();
  auto property = call->plan.brief ? mxnet::FnProperty::kAsync : mxnet::FnProperty::kNormal;
  const auto drop = [](void* done) { delete static_cast<Work*>(done); };
  if (MXEnginePushSync(run, work, drop, &context, &reads, 1, &writes, 1, &property, 0,
                       keywords.op->name.c_str())) {
    throw dmlc::Error(MXGetLastError());
  }
  return result.release();
}

}  // namespace

// Returns how many outputs there are. -1 is for MXGetLastError.
MXPOOL_EXPORT int mxpool_invoke(const Keywords* keywords, NDArrayHandle data,
                                Results* results) try {
  if ((results->first = push(*keywords, *static_cast<const NDArray*>(data)))) return 1;
  int count = 0;
  if (MXImperativeInvoke(const_cast<nnvm::Op*>(keywords->registered), 1, &data, &count,
                         &results->all, keywords->count, keywords->keys, keywords->values)) {
    return -1;
  }
  results->first = results->all[0];
  return count;
} catch (const std::exception& error) {
  NNAPISetLastError(error.what());
  return -1;
}

}  // namespace mxpool
