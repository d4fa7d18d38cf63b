// An imperative call. MXNet's dispatch takes longer than a kernel does on a small array, and copies
// each of a network's parameters several times. So the usual call, on dense arrays on the CPU with
// no tape recording, is pushed to the engine from here.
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

bool is_usual(const NDArray& array, mxnet::Context context) {
  return !array.is_none() && array.storage_type() == mxnet::kDefaultStorage &&
         array.ctx() == context && mxnet::shape_is_known(array.shape()) && array.shape().Size() > 0;
}

void push(std::unique_ptr<Work> work, mxnet::Context context) {
  const Signature& node = *work->state.signature;
  std::vector<mxnet::Engine::VarHandle> reads, writes;
  reads.reserve(work->inputs.size());
  for (const NDArray& input : work->inputs) reads.push_back(input.var());
  for (const uint32_t number : node.auxiliary) writes.push_back(reads[number]);
  for (size_t n = 0; n < node.visible_outputs; ++n) writes.push_back(work->outputs[n].var());
  mxnet::Engine::Get()->DeduplicateVarHandle(&reads, &writes);
  auto property = work->state.eager ? mxnet::FnProperty::kAsync : mxnet::FnProperty::kNormal;
  const char* name = work->op.name.c_str();
  const auto drop = [](void* done) { delete static_cast<Work*>(done); };
  if (MXEnginePushSync(run, work.release(), drop, &context, reads.data(), reads.size(),
                       writes.data(), writes.size(), &property, 0, name)) {
    throw dmlc::Error(MXGetLastError());
  }
}

// Gives the visible outputs, or none if the call is not the usual one.
Arrays call_directly(const Keywords& keywords, const NDArray* const* given, int count) {
  const int64_t passes = imperative_passes();
  const bool train = passes == 1 << kTrain;
  if ((passes != 1 << kInfer && !train) || given[0]->is_none()) return {};
  const mxnet::Context context = given[0]->ctx();
  if (context.dev_type != mxnet::Context::kCPU) return {};
  prefetch(given, count);
  Arrays inputs;
  ShapeVector shapes;
  Ints dtypes;
  inputs.reserve(count), shapes.reserve(count), dtypes.reserve(count);
  for (int index = 0; index < count; ++index) {
    const NDArray& input = inputs.emplace_back(*given[index]);
    if (!is_usual(input, context)) return {};
    shapes.push_back(input.shape()), dtypes.push_back(input.dtype());
  }
  Request request(keywords.op->name);
  request.with_use(shapes, dtypes, context).with("passes", passes).about({});
  for (int index = 0; index < keywords.count; ++index) {
    request.attribute(keywords.keys[index], keywords.values[index]);
  }
  const auto call = request.ask<DirectCall>();
  if (!call->possible) return {};

  Arrays results;
  for (const Lengths& lengths : call->shapes) {
    const mxnet::TShape shape(lengths.begin(), lengths.end());
    results.emplace_back(shape, context, true, call->dtypes[results.size()]);
  }
  State state{keywords.op, {call, &call->signature}, {call, &call->plan}, call->plan.brief};
  std::unique_ptr<Work> work(new Work{*keywords.op, std::move(state), train, std::move(inputs),
                                      results, Requests(results.size(), mxnet::kWriteTo)});
  work->outputs.resize(call->signature.outputs.size());
  work->requests.resize(call->signature.outputs.size(), mxnet::kNullOp);
  push(std::move(work), context);
  return results;
}

}  // namespace

// Returns how many outputs there are. -1 is for MXGetLastError.
MXPOOL_EXPORT int mxpool_invoke(const Keywords* keywords, NDArray** inputs, int given,
                                Results* results) try {
  thread_local std::vector<NDArrayHandle> handles;
  const Arrays outputs = call_directly(*keywords, inputs, given);
  handles.clear();
  for (const NDArray& output : outputs) handles.push_back(new NDArray(output));
  int count = handles.size();
  if (count > 0) {
    results->all = handles.data();
  } else if (MXImperativeInvoke(const_cast<nnvm::Op*>(keywords->registered), given,
                                reinterpret_cast<NDArrayHandle*>(inputs), &count, &results->all,
                                keywords->count, keywords->keys, keywords->values)) {
    return -1;
  }
  results->first = results->all[0];
  return count;
} catch (const std::exception& error) {
  NNAPISetLastError(error.what());
  return -1;
}

}  // namespace mxpool
