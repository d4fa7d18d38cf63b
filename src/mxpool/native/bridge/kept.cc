// Memory that is derived from a weight, such as its packed form.
//
// A state does not outlive a call unless shapes are static, so this is stored with the weight: in
// the deleter of a pointer that its storage holds only to keep MXNet's allocator alive.
#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "layer.h"
#include "pages.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

constexpr size_t kMaxEntries = 4;  // per weight, for a layer that is shared or sees several sizes

struct Shelf {
  std::shared_ptr<mxnet::Storage> allocator;
  std::vector<std::shared_ptr<Kept::Entry>> entries;  // oldest first
  int exports = 0;  // live DLPack tensors, through which anyone may write

  void operator()(mxnet::Storage*) {}
};

std::mutex shelves;  // MXNet stops its engine before a fork, so this is free in a child

Shelf& shelf_of(const NDArray& weight) {
  auto& holder = weight.ptr_->storage_ref_;
  if (!std::get_deleter<Shelf>(holder)) holder.reset(holder.get(), Shelf{holder, {}});
  return *std::get_deleter<Shelf>(holder);
}

// Whether the array's version changes whenever its contents do. It does not for a graph's
// temporaries, which share memory, nor for memory that NumPy or another process can write.
bool is_versioned(const NDArray& array) {
  return !array.reuse_ && !array.ptr_->static_data &&
         array.ctx().dev_type != mxnet::Context::kCPUShared && !is_being_written(array);
}

}  // namespace

std::shared_ptr<char> allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, bytes) != 0) {
    fail("mxpool could not allocate " + std::to_string(bytes) + " bytes");
  }
  ask_for_huge_pages(memory, bytes);
  return {static_cast<char*>(memory), std::free};
}

Kept::Kept(const Routine& routine, const Arrays& inputs, Buffers& buffers)
    : weight_(inputs[routine.weight]) {
  const size_t version = weight_.version();
  std::vector<std::pair<const char*, size_t>> compared;
  for (const uint32_t index : routine.compared) {
    const NDArray& input = inputs[index];
    compared.emplace_back(static_cast<const char*>(buffers.read(input)), bytes_of(input));
  }
  const auto is_current = [&](const std::shared_ptr<Entry>& entry) {
    const auto same = [](const auto& now, const std::string& then) {
      return then.compare(0, then.size(), now.first, now.second) == 0;
    };
    return entry->version == version && entry->offset == weight_.byte_offset() &&
           entry->recipe == routine.recipe &&
           std::equal(compared.begin(), compared.end(), entry->compared.begin(),
                      entry->compared.end(), same);
  };
  if (is_versioned(weight_)) {
    const std::lock_guard<std::mutex> lock(shelves);
    const auto& entries = shelf_of(weight_).entries;
    const auto found = std::find_if(entries.begin(), entries.end(), is_current);
    if (found != entries.end()) entry_ = *found;
  }
  stale_ = entry_ == nullptr;
  if (!stale_) return;
  entry_ = std::make_shared<Entry>(
      Entry{routine.recipe, weight_.byte_offset(), version, {}, allocate(routine.kept_bytes)});
  for (const auto& values : compared) entry_->compared.emplace_back(values.first, values.second);
}

void Kept::publish() const {
  if (!stale_ || !is_versioned(weight_)) return;
  const std::lock_guard<std::mutex> lock(shelves);
  if (shelf_of(weight_).exports > 0) return;
  auto& entries = shelf_of(weight_).entries;
  const auto is_old = [&](const auto& entry) { return entry->version != entry_->version; };
  entries.erase(std::remove_if(entries.begin(), entries.end(), is_old), entries.end());
  if (entries.size() == kMaxEntries) entries.erase(entries.begin());
  entries.push_back(entry_);
}

// MXNDArrayToDLPack, which also keeps anything from being stored with the array while it is out.
MXPOOL_EXPORT int mxpool_to_dlpack(const NDArray* array, DLManagedTensor** result) {
  struct Export {
    DLManagedTensor original;
    NDArray array;
  };
  if (MXNDArrayToDLPack(const_cast<NDArray*>(array), reinterpret_cast<void**>(result))) return -1;
  (*result)->manager_ctx = new Export{**result, *array};
  (*result)->deleter = [](DLManagedTensor* tensor) {
    const std::unique_ptr<Export> ended(static_cast<Export*>(tensor->manager_ctx));
    *tensor = ended->original;
    tensor->deleter(tensor);
    const std::lock_guard<std::mutex> lock(shelves);
    --shelf_of(ended->array).exports;
  };
  const std::lock_guard<std::mutex> lock(shelves);
  ++shelf_of(*array).exports;
  shelf_of(*array).entries.clear();
  return 0;
}

}  // namespace mxpool
