#include "replies.h"

#include <list>
#include <mutex>
#include <string_view>
#include <unordered_map>

namespace mxpool {
namespace {

struct Entry {
  std::string request;
  std::shared_ptr<const void> reply;
  size_t bytes;
};

// Nothing waits or calls Python under the lock, so a fork may wait for it.
struct Replies {
  std::mutex mutex;
  std::list<Entry> entries;  // most recently used first
  std::unordered_map<std::string_view, std::list<Entry>::iterator> index;
  size_t bytes = 0, limit = 0;
};

Replies& replies = *new Replies;  // engine threads may outlive static destructors

const int fork_safe = pthread_atfork([] { replies.mutex.lock(); }, [] { replies.mutex.unlock(); },
                                     [] { replies.mutex.unlock(); });

}  // namespace

std::shared_ptr<const void> recall(const std::string& request) {
  const std::lock_guard lock(replies.mutex);
  const auto found = replies.index.find(request);
  if (found == replies.index.end()) return nullptr;
  replies.entries.splice(replies.entries.begin(), replies.entries, found->second);
  return found->second->reply;
}

void remember(const std::string& request, std::shared_ptr<const void> reply, size_t bytes) {
  std::list<Entry> dropped;  // destroyed outside the lock, since that may wait for a GPU
  const std::lock_guard lock(replies.mutex);
  if (replies.index.count(request)) return;  // another thread asked at the same time
  bytes += request.size() + sizeof(Entry);
  replies.entries.push_front({request, std::move(reply), bytes});
  replies.index[replies.entries.front().request] = replies.entries.begin();
  for (replies.bytes += bytes; replies.bytes > replies.limit;) {
    dropped.splice(dropped.begin(), replies.entries, std::prev(replies.entries.end()));
    replies.index.erase(dropped.front().request);
    replies.bytes -= dropped.front().bytes;
  }
}

MXPOOL_EXPORT void mxpool_limit_replies(size_t bytes) { replies.limit = bytes; }

}  // namespace mxpool
