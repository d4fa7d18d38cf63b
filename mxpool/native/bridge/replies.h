// The planner's replies, remembered for the whole process up to a number of bytes. The least
// recently used go first, and whoever still holds one keeps it.
#pragma once

#include <memory>
#include <string>

namespace mxpool {

// Null if it is not known.
std::shared_ptr<const void> recall(const std::string& request);
void remember(const std::string& request, std::shared_ptr<const void> reply, size_t bytes);

}  // namespace mxpool
