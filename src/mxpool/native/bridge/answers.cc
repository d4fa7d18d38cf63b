#include "answers.h"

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
  stock_entries.resize(reply.number());
  for (auto& entry : stock_entries) {
    entry.key = reply.bytes();
    entry.value = reply.bytes();
    entry.next = std::exchange(stock.dict.first, &entry);
  }
  stock.dict.size = stock_entries.size();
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
    launch.can_add = reply.number();
    launch.max_threads = reply.number();
    launch.entry = reinterpret_cast<void (*)(Call*)>(reply.number());
    launch.job = reply.bytes();
    launch.failure = reply.bytes();
    const auto release = reinterpret_cast<void (*)(void*)>(reply.number());
    void* const resource = reinterpret_cast<void*>(reply.number());
    if (release) launch.resource.reset(resource, release);
  }
}

const Launch* Plan::find(Pass pass, int64_t inner, bool add) const {
  for (const auto& launch : launches) {
    if (launch.pass == pass && launch.inner == inner && (launch.can_add || !add)) return &launch;
  }
  return nullptr;
}

}  // namespace mxpool
