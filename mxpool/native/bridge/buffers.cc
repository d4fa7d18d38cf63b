#include "buffers.h"

#include <cstring>

#include "../workarounds/pages.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

// With one position per channel, every format is the same memory.
bool has_one_position(const NDArray& array) {
  return array.shape().ProdShape(2, array.shape().ndim()) == 1;
}

dnnl::memory::desc describe(const NDArray& array, Format format) {
  const mxnet::TShape& shape = array.shape();
  dnnl::memory::desc result;
  dnnl_memory_desc_t& desc = result.data;
  auto& blocking = desc.format_desc.blocking;
  desc.ndims = shape.ndim();
  desc.data_type = array.dtype() == mshadow::kBfloat16 ? dnnl_bf16 : dnnl_f32;
  desc.format_kind = dnnl_blocked;
  std::copy(shape.begin(), shape.end(), desc.dims);
  std::copy(shape.begin(), shape.end(), desc.padded_dims);
  int64_t stride = format.inner;
  for (int axis = desc.ndims - 1; axis >= 2; stride *= shape[axis--]) {
    blocking.strides[axis] = stride;
  }
  blocking.strides[1] = format.blocked ? stride : 1;
  blocking.strides[0] = stride * (shape[1] / format.inner);
  if (format.blocked) {
    blocking.inner_nblks = 1;
    blocking.inner_blks[0] = format.inner;
    blocking.inner_idxs[0] = 1;
  }
  return result;
}

void* pointer_to(const NDArray& array) {
  return array.IsMKLDNNData() ? data_of(array.GetMKLDNNData()) : array.data().dptr_;
}

void copy(const NDArray& from, const NDArray& to) {
  if (from.IsMKLDNNData() || to.IsMKLDNNData()) {
    reorder(from.GetMKLDNNData(), to.GetMKLDNNData());
  } else {
    std::memcpy(to.data().dptr_, from.data().dptr_, bytes_of(from));
  }
}

// In a oneDNN format that no launch takes, or a view of an array in any.
bool has_foreign_format(const NDArray& array) {
  return array.IsMKLDNNData() && format_of(array).inner == 0;
}

}  // namespace

size_t bytes_of(const NDArray& array) {
  return array.shape().Size() * mshadow::mshadow_sizeof(array.dtype());
}

Format format_of(const NDArray& array) {
  if (!array.IsMKLDNNData() || array.IsView() || array.shape().ndim() < 3) return {};
  const dnnl_memory_desc_t actual = descriptor_of(array.GetMKLDNNData()).data;
  const auto& blocking = actual.format_desc.blocking;
  const bool blocked = blocking.inner_nblks == 1 && blocking.inner_idxs[0] == 1;
  const Format format{blocked ? blocking.inner_blks[0] : array.shape()[1], blocked};
  const dnnl_memory_desc_t expected = describe(array, format).data;
  bool same = actual.format_kind == dnnl_blocked && actual.data_type == expected.data_type &&
              actual.ndims == expected.ndims && blocking.inner_nblks == blocked;
  for (int axis = 0; same && axis < actual.ndims; ++axis) {
    same = actual.padded_dims[axis] == expected.dims[axis] &&
           (expected.dims[axis] == 1 ||
            blocking.strides[axis] == expected.format_desc.blocking.strides[axis]);
  }
  return same ? format : Format{};
}

bool Buffers::fits(const NDArray& array) const {
  if (!array.IsMKLDNNData()) return format_.inner == 0 || has_one_position(array);
  return format_.inner != 0 && format_of(array).inner == format_.inner;
}

void* Buffers::adopt_format(const NDArray& array) const {
  array.CheckAndAlloc();
  if (format_.inner == 0 || has_one_position(array)) return array.data().dptr_;
  return data_of(const_cast<NDArray&>(array).CreateMKLDNNData(describe(array, format_)));
}

NDArray Buffers::scratch_like(const NDArray& array) {
  scratch_.emplace_back(array.shape(), mxnet::Context::CPU(), false, array.dtype());
  adopt_format(scratch_.back());
  return scratch_.back();
}

const void* Buffers::read(const NDArray& array) {
  if (fits(array)) return pointer_to(array);
  if (array.IsMKLDNNData() && (format_.inner == 0 || format_of(array).inner == 0)) {
    scratch_.push_back(array.Reorder2Default());  // also resolves views
    return read(NDArray(scratch_.back()));
  }
  const NDArray converted = scratch_like(array);
  copy(array, converted);
  return pointer_to(converted);
}

void* Buffers::write(const NDArray& array, bool add, bool aliased) {
  if (!aliased) {
    if (has_foreign_format(array)) make_storage_plain(array);
    if (add && fits(array)) return pointer_to(array);
    // A view, or memory that is not MXNet's, cannot have a format of its own.
    if (!add && (fits(array) || !(array.IsView() || is_borrowed(array)))) {
      const_cast<NDArray&>(array).InvalidateMKLDNNData();
      allocate_result(array);
      void* data = adopt_format(array);
      ask_for_huge_pages(data, bytes_of(array));
      return data;
    }
  }
  const NDArray result = scratch_like(array);
  if (add) copy(array.IsView() ? array.Reorder2Default() : array, result);
  copy_back_.emplace_back(result, array);
  return pointer_to(result);
}

void* Buffers::discard(const NDArray& array) { return pointer_to(scratch_like(array)); }

void Buffers::finish() {
  for (const auto& pair : copy_back_) {
    if (has_foreign_format(pair.second)) make_storage_plain(pair.second);
    copy(pair.first, pair.second);
  }
  submit(onednn_stream(), true);
}

}  // namespace mxpool
