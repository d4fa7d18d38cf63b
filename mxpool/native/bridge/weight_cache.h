// Memory that a routine derives from a weight, such as its packed form. A state does not outlive a
// call unless shapes are static, so this is stored with the weight, and lives as long as that does.
#pragma once

#include "buffers.h"
#include "protocol.h"

namespace mxpool {

// Aligned to a cache line.
std::shared_ptr<char> allocate(size_t bytes);

class WeightCache {
 public:
  WeightCache(const Cache& cache, const Arrays& inputs, Buffers& buffers);
  bool is_stale() const { return stale_; }
  char* data() const { return entry_->memory.get(); }
  // Once it has been written, later calls may use it.
  void publish() const;

  struct Entry {
    std::string description;
    size_t offset, version;  // of the weight in its storage, and of that storage
    std::vector<std::string> compared;
    std::shared_ptr<char> memory;
  };

 private:
  const mxnet::NDArray& weight_;
  std::shared_ptr<Entry> entry_;
  bool stale_;
};

}  // namespace mxpool
