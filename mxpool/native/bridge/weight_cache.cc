#include "weight_cache.h"

#include <cstdlib>
#include <mutex>

#include "../workarounds/pages.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

constexpr size_t kMaxEntries = 4;  // per weight, for a layer that is shared or sees several sizes

struct Cached {
  std::vector<std::shared_ptr<WeightCache::Entry>> entries;  // oldest first
  int exports = 0;  // live DLPack tensors, through which anyone may write
};

std::mutex caches;  // MXNet stops its engine before a fork, so this is free in a child

Cached& cached_with(const NDArray& weight) { return attached_to<Cached>(weight); }

// Whether the array's version changes whenever its contents do. It does not for a graph's
// temporaries, which share memory, nor for memory that NumPy or another process can write.
bool is_versioned(const NDArray& array) {
  return !is_temporary(array) && !is_borrowed(array) &&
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

WeightCache::WeightCache(const Cache& cache, const Arrays& inputs, Buffers& buffers)
    : weight_(inputs[cache.weight]) {
  const size_t version = weight_.version();
  std::vector<std::pair<const char*, size_t>> compared;
  for (const uint32_t index : cache.compared) {
    const NDArray& input = inputs[index];
    compared.emplace_back(static_cast<const char*>(buffers.read(input)), bytes_of(input));
  }
  const auto is_current = [&](const std::shared_ptr<Entry>& entry) {
    const auto same = [](const auto& now, const std::string& then) {
      return then.compare(0, then.size(), now.first, now.second) == 0;
    };
    return entry->version == version && entry->offset == weight_.byte_offset() &&
           entry->description == cache.description &&
           std::equal(compared.begin(), compared.end(), entry->compared.begin(),
                      entry->compared.end(), same);
  };
  if (is_versioned(weight_)) {
    const std::lock_guard<std::mutex> lock(caches);
    const auto& entries = cached_with(weight_).entries;
    const auto found = std::find_if(entries.begin(), entries.end(), is_current);
    if (found != entries.end()) entry_ = *found;
  }
  stale_ = entry_ == nullptr;
  if (!stale_) return;
  entry_ = std::make_shared<Entry>(
      Entry{cache.description, weight_.byte_offset(), version, {}, allocate(cache.bytes)});
  for (const auto& values : compared) entry_->compared.emplace_back(values.first, values.second);
}

void WeightCache::publish() const {
  if (!stale_ || !is_versioned(weight_)) return;
  const std::lock_guard<std::mutex> lock(caches);
  if (cached_with(weight_).exports > 0) return;
  auto& entries = cached_with(weight_).entries;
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
    const std::lock_guard<std::mutex> lock(caches);
    --cached_with(ended->array).exports;
  };
  const std::lock_guard<std::mutex> lock(caches);
  ++cached_with(*array).exports;
  cached_with(*array).entries.clear();
  return 0;
}

}  // namespace mxpool
