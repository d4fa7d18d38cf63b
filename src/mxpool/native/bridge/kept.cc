// Memory that is derived from a weight, such as its packed form.
//
// A state does not outlive a call unless shapes are static, so this is stored with the weight: in
// the deleter of a pointer that its storage holds only to keep MXNet's allocator alive.
#include <algorithm>
#include <cstdlib>

#include "layer.h"

namespace mxpool {
namespace {

using mxnet::NDArray;

constexpr size_t kMaxEntries = 4;  // per weight, for a layer that is shared or sees several sizes

struct Shelf {
  std::shared_ptr<mxnet::Storage> allocator;
  std::vector<std::shared_ptr<Kept::Entry>> entries;  // oldest first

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
    : weight_(inputs[routine.weight]), entry_(std::make_shared<Entry>()) {
  Entry& wanted = *entry_;
  wanted.key = std::to_string(weight_.byte_offset()) + routine.recipe;
  wanted.version = weight_.version();
  for (const uint32_t index : routine.compared) {
    const auto* values = static_cast<const char*>(buffers.read(inputs[index]));
    wanted.compared.append(values, bytes_of(inputs[index]));
  }
  if (is_versioned(weight_)) {
    const std::lock_guard<std::mutex> lock(shelves);
    for (const auto& entry : shelf_of(weight_).entries) {
      if (entry->version != wanted.version || entry->key != wanted.key ||
          entry->compared != wanted.compared) {
        continue;
      }
      entry_ = entry, stale_ = false;
      return;
    }
  }
  wanted.memory = allocate(routine.kept_bytes);
}

void Kept::publish() const {
  if (!stale_ || !is_versioned(weight_)) return;
  const std::lock_guard<std::mutex> lock(shelves);
  auto& entries = shelf_of(weight_).entries;
  const auto is_old = [&](const auto& entry) { return entry->version != entry_->version; };
  entries.erase(std::remove_if(entries.begin(), entries.end(), is_old), entries.end());
  if (entries.size() == kMaxEntries) entries.erase(entries.begin());
  entries.push_back(entry_);
}

}  // namespace mxpool
