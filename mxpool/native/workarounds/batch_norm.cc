// Guards around stock's BatchNorm, on any data but NCHW.
#include "batch_norm.h"

#include "../bridge/buffers.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

nnvm::ObjectPtr quantize_batch_norm(const Quantize& stock, const NodeAttrs& attrs) {
  return axis_of(attrs) == 1 ? stock(attrs) : not_quantized(attrs);
}

// Stock sees any data but NCHW as (outer, C, 1, inner), and writes to a view of that shape. With
// axes of length 1, oneDNN's cache may give it a primitive that has the same layout under another
// name. A view cannot take that name, and stock then follows a null pointer. So it gets no view.
void run_batch_norm(const Compute<NodeAttrs, Arrays>& stock, const NodeAttrs& attrs,
                    const mxnet::OpContext& context, const Arrays& inputs, const Requests& requests,
                    const Arrays& outputs) {
  const mxnet::TShape& shape = inputs[0].shape();
  const int rank = shape.ndim(), axis = axis_of(attrs), dtype = inputs[0].dtype();
  const bool uses_onednn = dtype == mshadow::kFloat32 || dtype == mshadow::kBfloat16;
  const bool as_it_is = axis == 1 && rank == 4;
  if (!uses_onednn || shape.Size() == 0 || (as_it_is && !outputs[0].IsView())) {
    return stock(attrs, context, inputs, requests, outputs);
  }
  const int channel = (axis + rank) % rank;
  const auto product = [&](int from, int to) -> int64_t { return shape.ProdShape(from, to); };
  const mxnet::TShape folded{product(0, channel), shape[channel], 1, product(channel + 1, rank)};
  Arrays plain_inputs = inputs, whole_outputs = outputs;
  if (inputs[0].IsMKLDNNData()) plain_inputs[0] = inputs[0].Reorder2Default();
  Buffers buffers({});
  void* result = buffers.write(outputs[0], false, false);
  whole_outputs[0] =
      NDArray(mxnet::TBlob(result, as_it_is ? shape : folded, mshadow::cpu::kDevMask, dtype), 0);
  stock(attrs, context, plain_inputs, requests, whole_outputs);
  buffers.finish();
}

// The gradient reshapes its arrays in the same way, which it cannot do in oneDNN's formats.
void run_gradient(const Compute<NodeAttrs, Arrays>& stock, const NodeAttrs& attrs,
                  const mxnet::OpContext& context, const Arrays& inputs, const Requests& requests,
                  const Arrays& outputs) {
  if (axis_of(attrs) == 1 && inputs[0].shape().ndim() == 4) {
    return stock(attrs, context, inputs, requests, outputs);
  }
  Arrays plain = inputs;
  for (NDArray& array : plain) array = array.Reorder2Default();
  stock(attrs, context, plain, requests, outputs);
}

}  // namespace

MXPOOL_EXPORT int mxpool_guard_batch_norm() {
  return wrap_attribute("BatchNorm", "FQuantizedOp", quantize_batch_norm) &&
         wrap_attribute("BatchNorm", "FComputeEx<cpu>", run_batch_norm) &&
         wrap_attribute("_backward_BatchNorm", "FComputeEx<cpu>", run_gradient) &&
         wrap_attribute("_contrib_BatchNormWithReLU", "FComputeEx<cpu>", run_batch_norm);
}

}  // namespace mxpool
