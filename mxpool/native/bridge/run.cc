// Runs a routine: on the CPU's threads, or on a GPU worker's stream.
#include "launch.h"
#include "operator.h"
#include "weight_cache.h"

namespace mxpool {
namespace {

using mxnet::kAddTo;
using mxnet::kNullOp;

bool wants_nothing(const Requests& requests) {
  return std::all_of(requests.begin(), requests.end(), [](auto each) { return each == kNullOp; });
}

void check_arity(const Hooked& self, const Signature& node, size_t inputs, size_t outputs) {
  const size_t gradient_inputs = node.differentiable_outputs.size() + node.saved.size();
  if ((self.order == kForwardOp && outputs != node.outputs.size()) ||
      (self.order == kBackwardOp && inputs != gradient_inputs)) {
    fail(self.op.name +
         " is part of a graph that was built before `import mxpool`; build it again");
  }
}

const Plan& plan_of(const Hooked& self, const State& state) {
  return self.order == kTangentOp && state.second_order ? *state.second_order : *state.plan;
}

// The first routine for the pass whose format `fits`, or else the one for any format.
template <class Fits>
const Routine* find(const Plan& plan, Pass pass, Fits fits) {
  for (const Routine& routine : plan.routines) {
    if (routine.serves(pass) && (routine.format == 0 || fits(routine.format))) return &routine;
  }
  return nullptr;
}

// A forward pass goes by the mode and by what is wanted, and a gradient by the forward pass.
template <class Fits>
const Routine& choose(const Hooked& self, State& state, bool train, const Requests& requests,
                      Fits fits) {
  const Plan& plan = plan_of(self, state);
  const bool has_hidden = state.signature->outputs.size() > state.signature->visible_outputs;
  Pass pass = kTangent;
  if (self.order == kForwardOp) {
    const bool records = (!has_hidden || requests.back() != kNullOp) && find(plan, kRecord, fits);
    pass = state.pass = train ? kTrain : records ? kRecord : kInfer;
  } else if (has_hidden && state.pass == kInfer) {
    fail(self.op.name + ": backward needs a forward pass that was run for it");
  } else if (self.order == kBackwardOp) {
    pass = state.pass == kTrain ? kBackward : kPredictBackward;
  }
  const Routine* routine = find(plan, pass, fits);
  if (routine == nullptr) fail(self.op.name + " has no gradient for this dtype");
  return *routine;
}

template <class Memory>
bool is_due(const Step& step, const Requests& requests, const Memory& memory) {
  switch (step.when) {
    case kWanted:
      return requests[step.output] != kNullOp;
    case kAdded:
      return requests[step.output] == kAddTo;
    case kOverwritten:
      return requests[step.output] != kAddTo;
    case kStale:
      return memory.is_stale(step.output);
    default:
      return true;
  }
}

// `memory` gives each array's address, and whether a weight cache is stale.
template <class Memory>
void run_steps(const Operator& op, const Routine& routine, const Requests& requests, Memory& memory,
               int threads, void* stream) {
  std::vector<DueStep> due;
  due.reserve(routine.steps.size());
  for (const Step& step : routine.steps) {
    if (!is_due(step, requests, memory)) continue;
    DueStep& next = due.emplace_back(DueStep{&step});
    for (size_t index = 0; index < step.arrays.size(); ++index) {
      const Array& array = step.arrays[index];
      if (array.space == kNowhere) continue;
      next.arrays[index] = static_cast<const char*>(memory.start(array)) + array.offset;
      next.add |= array.space == kTotal && requests[array.number] == kAddTo;
    }
  }
  if (const DueStep* failed = launch(due, threads, stream)) {
    fail(op.name + ": " + failed->step->failure + " (status " + std::to_string(failed->status) +
         ")");
  }
}

// One per thread, as large as the largest routine has needed, so that its pages stay mapped. What
// is too large to keep lasts for one run.
std::shared_ptr<char> thread_scratch(size_t bytes) {
  constexpr size_t kMostKept = 512 << 20;
  if (bytes > kMostKept) return allocate(bytes);
  thread_local std::shared_ptr<char> memory;
  thread_local size_t size = 0;
  if (bytes > size) {
    memory.reset(), size = 0;
    memory = allocate(bytes), size = bytes;
  }
  return memory;
}

// The arrays of one run. Each is touched only when a step first needs it.
class CpuMemory {
 public:
  CpuMemory(const Routine& routine, Format format, const Arrays& inputs, const Requests& requests,
            const Arrays& outputs)
      : inputs_(inputs),
        outputs_(outputs),
        requests_(requests),
        formatted_(format),
        scratch_(routine.scratch_bytes ? thread_scratch(routine.scratch_bytes) : nullptr),
        found_(inputs.size() + 2 * outputs.size()) {
    caches_.reserve(routine.caches.size());
    for (const Cache& cache : routine.caches) caches_.emplace_back(cache, inputs, plain_);
  }

  bool is_stale(size_t cache) const { return caches_[cache].is_stale(); }

  const void* start(const Array& array) {
    if (array.space == kScratch) return scratch_.get();
    const size_t number = array.number;
    if (array.space == kCache) return caches_[number].data();
    if (array.space == kInput) {
      const void*& found = found_[number];
      return found ? found : found = buffers_for(inputs_[number]).read(inputs_[number]);
    }
    const bool adds = array.space == kTotal && requests_[number] == kAddTo;
    const void*& found = found_[inputs_.size() + 2 * number + adds];
    return found ? found : found = write(outputs_[number], requests_[number], adds);
  }

  // Whether every output that is to be added to has been.
  bool has_added() const {
    for (size_t number = 0; number < outputs_.size(); ++number) {
      const bool adds = requests_[number] == kAddTo && outputs_[number].shape().Size() > 0;
      if (adds && !found_[inputs_.size() + 2 * number + 1]) return false;
    }
    return true;
  }

  void finish() {
    formatted_.finish(), plain_.finish();
    for (const WeightCache& cache : caches_) cache.publish();
  }

 private:
  // oneDNN's formats are for the data's dtype. MXNet sees an array of another as plain, whatever
  // order a routine keeps its elements in.
  Buffers& buffers_for(const mxnet::NDArray& array) {
    return array.dtype() == inputs_[0].dtype() ? formatted_ : plain_;
  }

  void* write(const mxnet::NDArray& output, mxnet::OpReqType request, bool adds) {
    Buffers& buffers = buffers_for(output);
    if (!adds && (request == kNullOp || request == kAddTo)) return buffers.discard(output);
    const auto aliases = [&](const mxnet::NDArray& input) { return input.var() == output.var(); };
    return buffers.write(output, adds, std::any_of(inputs_.begin(), inputs_.end(), aliases));
  }

  const Arrays &inputs_, &outputs_;
  const Requests& requests_;
  Buffers formatted_, plain_{{}};
  std::shared_ptr<char> scratch_;
  std::vector<WeightCache> caches_;
  std::vector<const void*> found_;  // each input, and then each output and its total
};

// A kernel skips an output whose address is null.
struct GpuMemory {
  const Operator& op;
  const Blobs &inputs, &outputs;
  const Requests& requests;

  bool is_stale(size_t) const { return false; }

  const void* start(const Array& array) const {
    if (array.space == kInput) return inputs[array.number].dptr_;
    if (requests[array.number] == kNullOp) return nullptr;
    const auto begin = [](const mxnet::TBlob& blob) { return static_cast<char*>(blob.dptr_); };
    const auto end = [&](const mxnet::TBlob& blob) {
      return begin(blob) + blob.Size() * mshadow::mshadow_sizeof(blob.type_flag_);
    };
    const mxnet::TBlob& output = outputs[array.number];
    for (const auto& input : inputs) {
      if (begin(input) < end(output) && begin(output) < end(input)) {
        fail(op.name + ": out shares memory with an input, but must not on a GPU");
      }
    }
    return output.dptr_;
  }

  bool is_aligned(int64_t bytes) const {
    uintptr_t addresses = 0;
    for (const auto& input : inputs) addresses |= uintptr_t(input.dptr_);
    for (size_t number = 0; number < outputs.size(); ++number) {
      if (requests[number] != kNullOp) addresses |= uintptr_t(outputs[number].dptr_);
    }
    return addresses % bytes == 0;
  }
};

// Stock's operator may have more outputs, for oneDNN. Its GPU code counts those but ignores them,
// so the first output, and its gradient, stand in for all.
void run_stock(const Hooked& self, const Signature& node, const mxnet::OpContext& context,
               const Blobs& inputs, const Requests& requests, const Blobs& outputs) {
  const auto& run = self.op.stock.on_gpu[self.order];
  if (!run) {
    fail(self.op.name + ": stock's GPU code has no second-order gradient; mxpool's kernels for " +
         "pooling do, and `mxpool info` says whether they run");
  }
  const size_t count = self.op.stock.outputs ? self.op.stock.outputs(node.stock) : 1;
  if (self.order == kForwardOp) {
    return run(node.stock, context, inputs, Requests(count, requests[0]), Blobs(count, outputs[0]));
  }
  Blobs given(count, inputs[0]);
  for (size_t index = 0; index < node.saved.size(); ++index) {
    const size_t array = node.saved[index], first_output = node.inputs.size();
    const size_t copies = array < first_output ? 1 : array == first_output ? count : 0;
    given.insert(given.end(), copies, inputs[node.differentiable_outputs.size() + index]);
  }
  run(node.stock, context, given, requests, outputs);
}

}  // namespace

void run_on_cpu(const Hooked& self, State& state, bool train, const Arrays& inputs,
                const Requests& requests, const Arrays& outputs) {
  check_arity(self, *state.signature, inputs.size(), outputs.size());
  if (wants_nothing(requests)) return;
  if (self.order == kForwardOp) {
    // An input in a oneDNN format is read through a copy, which would take its update.
    for (const uint32_t number : state.signature->auxiliary) {
      if (inputs[number].IsMKLDNNData()) make_storage_plain(inputs[number]);
    }
    state.format = format_of(inputs[0]);
  }
  const auto fits = [&](int64_t format) { return format == state.format.inner; };
  const Routine& routine = choose(self, state, train, requests, fits);
  if (routine.format == 0) state.format = {};

  // A second team, on the caller's thread, would make libgomp stop spinning in MXNet's.
  const bool alone = state.eager && std::this_thread::get_id() == state.caller;
  const Team team(state.plan->threads);  // that oneDNN's primitives were described for
  CpuMemory memory(routine, state.format, inputs, requests, outputs);
  run_steps(self.op, routine, requests, memory, alone ? 1 : state.plan->threads, nullptr);
  memory.finish();
  // Stock's inference leaves a weight in oneDNN's format. As in stock's training it is put back, or
  // each pass and each update would convert it. Our own inference has the weight cache.
  for (size_t n = 1; train && self.order == kForwardOp && n < inputs.size(); ++n) {
    const mxnet::NDArray& input = inputs[n];
    if (input.IsMKLDNNData() && !is_temporary(input)) input.Reorder2DefaultAsync();
  }
  if (!memory.has_added()) fail(self.op.name + " cannot add to an array of this dtype");
}

// The engine has selected the device, and does the waiting.
void run_on_gpu(const Hooked& self, State& state, const mxnet::OpContext& context,
                const Blobs& inputs, const Requests& requests, const Blobs& outputs) {
  check_arity(self, *state.signature, inputs.size(), outputs.size());
  const auto is_empty = [](const mxnet::TBlob& blob) { return blob.Size() == 0; };
  if (wants_nothing(requests) || std::all_of(outputs.begin(), outputs.end(), is_empty)) return;
  if (const auto& run = self.op.stock.stateful_on_gpu[self.order]; run && state.stock) {
    return run(state.stock, context, inputs, requests, outputs);
  }
  if (state.plan->by_stock) {
    return run_stock(self, *state.signature, context, inputs, requests, outputs);
  }
  GpuMemory memory{self.op, inputs, outputs, requests};
  const auto fits = [&](int64_t alignment) { return memory.is_aligned(alignment); };
  const Routine& routine = choose(self, state, context.is_train, requests, fits);
  run_steps(self.op, routine, requests, memory, 1, cuda_stream(context));
}

}  // namespace mxpool
