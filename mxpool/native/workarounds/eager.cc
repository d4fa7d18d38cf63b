#include "eager.h"

namespace mxpool {
namespace {

thread_local const char* eager_name = nullptr;

void push(void* engine, void* function, mxnet::Context context, const void* reads,
          const void* writes, mxnet::FnProperty property, int priority, const char* name) {
  if (name && name == std::exchange(eager_name, nullptr)) property = mxnet::FnProperty::kAsync;
  push_sync(engine, function, context, reads, writes, property, priority, name);
}

}  // namespace

void run_next_push_eagerly(const nnvm::Op* op) { eager_name = op ? op->name.c_str() : nullptr; }

MXPOOL_EXPORT int mxpool_push_eagerly() {
  return override_method(per_device_engine_vtable, push_sync, push) &&
         override_method(pooled_engine_vtable, push_sync, push);
}

}  // namespace mxpool
