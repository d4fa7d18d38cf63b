#include "pages.h"

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>

namespace mxpool {
namespace {

using Handle = mxnet::Storage::Handle;

constexpr size_t kLarge = 4 << 20;  // where NumPy, too, starts to ask for huge pages
constexpr size_t kMostTracked = 256 << 20;

// From MXNet's own allocator, so whoever holds one may also free it in the ordinary way.
struct Block {
  void* data;
  size_t bytes;
  bool spare;
};

// The latest results, oldest first. Arrays are still freed while the process exits.
std::list<Block>& blocks = *new std::list<Block>;

// Nobody waits for this, since a fork may copy it locked. Whoever misses it does without the list.
std::unique_lock<std::mutex> try_lock() {
  static std::mutex& mutex = *new std::mutex;
  return {mutex, std::try_to_lock};
}

void forget_down_to(size_t limit) {
  size_t tracked = 0;
  for (const Block& block : blocks) tracked += block.bytes;
  for (; tracked > limit; blocks.pop_front()) {
    tracked -= blocks.front().bytes;
    if (blocks.front().spare) std::free(blocks.front().data);
  }
}

bool keep(const Handle& handle) {
  const auto lock = try_lock();
  if (!lock) return false;
  for (Block& block : blocks) {
    if (block.data == handle.dptr && block.bytes == handle.size) return block.spare = true;
  }
  return false;
}

void free_or_keep(void* manager, Handle handle) {
  if (handle.size < kLarge || !keep(handle)) free_on_cpu(manager, handle);
}

void release_all() {
  if (const auto lock = try_lock()) forget_down_to(0);
}

}  // namespace

void ask_for_huge_pages(void* data, size_t bytes) {
  if (bytes >= kLarge) madvise(page_of(data), bytes, MADV_HUGEPAGE);
}

void allocate_result(const mxnet::NDArray& array) {
  Handle* const fresh = allocate_if_new(array);  // in any case, for MXNet's memory profile
  if (fresh == nullptr) return;
  Handle& handle = *fresh;
  if (handle.size < kLarge || handle.size > kMostTracked ||
      handle.ctx.dev_type != mxnet::Context::kCPU) {
    return;
  }
  const auto lock = try_lock();
  if (!lock) return;
  // An entry with this address is of a block that was freed behind the list's back.
  blocks.remove_if([&](const Block& block) { return block.data == handle.dptr; });
  const auto fits = [&](const Block& block) { return block.spare && block.bytes == handle.size; };
  const auto found = std::find_if(blocks.rbegin(), blocks.rend(), fits);
  if (found != blocks.rend()) {
    std::free(std::exchange(handle.dptr, found->data));
    blocks.erase(std::next(found).base());
  }
  blocks.push_back({handle.dptr, handle.size, false});
  forget_down_to(kMostTracked);
}

MXPOOL_EXPORT int mxpool_reuse_pages() {
  return override_entry(cpu_storage_vtable + kStorageFree, free_or_keep) &&
         override_entry(cpu_storage_vtable + kStorageReleaseAll, release_all) &&
         pthread_atfork(nullptr, nullptr, release_all) == 0;
}

}  // namespace mxpool
