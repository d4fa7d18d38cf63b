// An imperative call. MXNet's dispatch takes longer than pooling a small array does, so the usual
// call, on a dense array on the CPU with no tape recording, is pushed to the engine from here.
#include <nnvm/c_api.h>

#include "operator.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

// As in invoke.py.
struct Keywords {
  const nnvm::Op* registered;
  const Operator* op;
  int count;
  const char **keys, **values;
};

struct Task {
  const Operator& op;
  State state;
  Arrays inputs, outputs;
};

bool is_usual(const NDArray& data) {
  return !data.is_none() && data.storage_type() == mxnet::kDefaultStorage &&
         data.ctx().dev_type == mxnet::Context::kCPU && mxnet::shape_is_known(data.shape()) &&
         data.shape().Size() > 0 && !is_recording();
}

std::shared_ptr<const Inference> plan(const Keywords& keywords, const NDArray& data) {
  const std::string use = to_text({data.shape()}, {data.dtype()}, data.ctx());
  Question question(Inference::kQuestion, keywords.op->name, "inference;" + use);
  for (int index = 0; index < keywords.count; ++index) {
    question.add(keywords.keys[index]), question.add(keywords.values[index]);
  }
  return ask<Inference>(question);
}

void run(void*, void* pointer) {
  static const Requests& requests = *new Requests{mxnet::kWriteTo, mxnet::kNullOp};
  Task& task = *static_cast<Task*>(pointer);
  compute({task.op, kTrain}, task.state, task.inputs, requests, task.outputs);
}

// Null if the node has more outputs than one to show.
NDArray* push(const Keywords& keywords, const NDArray& data) {
  const auto answer = plan(keywords, data);
  if (answer->node.visible_outputs > 1) return nullptr;
  const bool brief = answer->plan.brief;
  mxnet::Context context = data.ctx();
  auto result = std::make_unique<NDArray>(answer->output.shape, context, true, data.dtype());
  State state{{answer, &answer->node}, {}, {answer, &answer->plan}, nullptr, brief, {}};
  Task* task = new Task{*keywords.op, std::move(state), Arrays(1, data),
                        Arrays(answer->node.output_names.size())};
  task->outputs[0] = *result;
  auto reads = data.var(), writes = result->var();
  auto property = brief ? mxnet::FnProperty::kAsync : mxnet::FnProperty::kNormal;
  const auto drop = [](void* done) { delete static_cast<Task*>(done); };
  if (MXEnginePushSync(run, task, drop, &context, &reads, 1, &writes, 1, &property, 0,
                       keywords.op->name.c_str())) {
    throw dmlc::Error(MXGetLastError());
  }
  return result.release();
}

}  // namespace

// Stores the outputs, two at most, and returns how many there are. -1 is for MXGetLastError.
MXPOOL_EXPORT int mxpool_invoke(const Keywords* keywords, NDArrayHandle data,
                                NDArrayHandle* outputs) try {
  const NDArray& array = *static_cast<const NDArray*>(data);
  if (is_usual(array) && (*outputs = push(*keywords, array))) return 1;
  int count = 0;
  NDArrayHandle* made = nullptr;
  if (MXImperativeInvoke(const_cast<nnvm::Op*>(keywords->registered), 1, &data, &count, &made,
                         keywords->count, keywords->keys, keywords->values)) {
    return -1;
  }
  std::copy_n(made, count, outputs);
  return count;
} catch (const std::exception& error) {
  NNAPISetLastError(error.what());
  return -1;
}

}  // namespace mxpool
