// Waking an engine thread takes longer than a brief routine does. The engine runs "asynchronous"
// work on the caller's thread if its inputs are ready, and queues it as usual if they are not. But
// an operator that declares itself so must report its own end, which frees a closure that MXNet
// goes on to use. So the operator stays synchronous, and only its push is relabelled.
#pragma once

#include "../abi/abi.h"

namespace mxpool {

// If this thread's next push is of this operator. Null cancels.
void run_next_push_eagerly(const nnvm::Op* op);

}  // namespace mxpool
