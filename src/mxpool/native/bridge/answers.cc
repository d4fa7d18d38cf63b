#include "answers.h"

#include <cstdlib>

namespace mxpool {

Oracle oracle = nullptr;

Description::Description(Reply& reply) {
  output_names.resize(reply.number());
  for (auto& name : output_names) name = reply.bytes();
  visible_outputs = reply.number();
  argmax_dtype = reply.number();
  saved = reply.number();
  needed = reply.number();
  quantizable = reply.number();
  twice_differentiable = reply.number();
  read_stand_in(reply);
}

void StandIn::read_stand_in(Reply& reply) {
  stock_entries.resize(reply.number());
  for (auto& entry : stock_entries) {
    entry.key = reply.bytes();
    entry.value = reply.bytes();
    entry.next = std::exchange(stock.dict.first, &entry);
  }
  stock.dict.size = stock_entries.size();
}

void StandIn::parse_with(const Function<void(NodeAttrs*)>& parse, const nnvm::Op* op) const {
  if (!parse || !stock.parsed.empty()) return;
  stock.op = op;
  parse(&stock);
}

OutputShape::OutputShape(Reply& reply) : shape(reply.number(), -1) {
  for (auto& length : shape) length = reply.number();
}

Plan::Plan(Reply& reply) {
  brief = reply.number();
  launches.resize(reply.number());
  for (auto& launch : launches) {
    launch.pass = reply.number();
    launch.inner = reply.number();
    launch.read(reply);
  }
}

void Launch::read(Reply& reply) {
  can_add = reply.number();
  max_threads = reply.number();
  entry = reinterpret_cast<void (*)(Call*)>(reply.number());
  job = reply.bytes();
  failure = reply.bytes();
  const auto release = reinterpret_cast<void (*)(void*)>(reply.number());
  void* const owned = reinterpret_cast<void*>(reply.number());
  if (release) resource.reset(owned, release);
}

void Launch::run(Call* call, int64_t threads) const {
  call->job = job.data();
  call->threads = std::min(max_threads, threads);
  if (call->threads == 1) return entry(call);
#pragma omp parallel num_threads(call->threads)
  entry(call);
}

const Launch* Plan::find(Pass pass, int64_t inner, bool add) const {
  for (const auto& launch : launches) {
    if (launch.pass == pass && launch.inner == inner && (launch.can_add || !add)) return &launch;
  }
  return nullptr;
}

const char* purpose(const NodeAttrs& attrs) {
  bool recording = false;
  MXAutogradIsRecording(&recording);
  return !is_imperative(attrs) ? "graph" : recording ? "training" : "inference";
}

std::string to_text(const mxnet::ShapeVector& shapes) {
  std::string text;
  for (const auto& shape : shapes) {
    for (int axis = 0; axis < shape.ndim(); ++axis) (text += std::to_string(shape[axis])) += ' ';
    text += ',';
  }
  return text;
}

std::string to_text(const std::vector<int>& dtypes) {
  std::string text;
  for (const int dtype : dtypes) (text += std::to_string(dtype)) += ' ';
  return text;
}

std::string to_text(const mxnet::ShapeVector& shapes, const std::vector<int>& dtypes,
                    mxnet::Context context) {
  const bool on_cpu = context.dev_mask() == mshadow::cpu::kDevMask;
  const char* backend = std::getenv("MXPOOL_BACKEND");
  return to_text(shapes) + ';' + to_text(dtypes) + ';' +
         (on_cpu ? "cpu" : std::to_string(context.dev_id)) + ';' + (backend ? backend : "");
}

}  // namespace mxpool
