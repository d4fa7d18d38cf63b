// In place, stock's reshape leaves a 5-D array in oneDNN's format, which then has the wrong rank
// for the oneDNN operator that reads it.
#include "../abi/abi.h"

namespace mxpool {
namespace {

void run_reshape(const Compute<NodeAttrs, Arrays>& stock, const NodeAttrs& attrs,
                 const mxnet::OpContext& context, const Arrays& inputs, const Requests& requests,
                 const Arrays& outputs) {
  const mxnet::NDArray& data = inputs[0];
  if (requests[0] == mxnet::kWriteInplace && data.shape().ndim() > 4 && data.IsMKLDNNData()) {
    make_storage_plain(data);
  }
  stock(attrs, context, inputs, requests, outputs);
}

}  // namespace

MXPOOL_EXPORT int mxpool_guard_reshape() {
  const auto wrap = [](const char* op) {
    return wrap_attribute(op, "FComputeEx<cpu>", run_reshape);
  };
  return wrap("Reshape") && wrap("Flatten") && wrap("expand_dims");
}

}  // namespace mxpool
