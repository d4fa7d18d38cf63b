// Runs a layer's routine on an engine thread.
#include <omp.h>

#include <algorithm>

#include "layer.h"

namespace mxpool {
namespace {

using mxnet::kAddTo;
using mxnet::kNullOp;

// One per thread, as large as the largest routine has needed, so that its pages stay mapped.
char* scratch(size_t bytes) {
  thread_local std::shared_ptr<char> memory;
  thread_local size_t size = 0;
  if (bytes > size) {
    memory.reset(), size = 0;
    memory = allocate(bytes), size = bytes;
  }
  return memory.get();
}

// The arrays of one run. Each is touched only when a step first needs it.
class Run {
 public:
  Run(const Routine& routine, const Arrays& inputs, const Requests& requests, const Arrays& outputs)
      : inputs_(inputs),
        outputs_(outputs),
        requests_(requests),
        scratch_(scratch(routine.scratch_bytes)),
        kept_(routine.kept_bytes ? new Kept(routine, inputs, buffers_) : nullptr),
        found_(inputs.size() + 2 * outputs.size()) {}

  bool needs(const Place& place) const {
    if (place.space == kOutput) return requests_[place.number] != kNullOp;
    if (place.space == kTotal) return requests_[place.number] == kAddTo;
    return place.space != kKept || kept_->is_stale();
  }

  const char* address(const Place& place) {
    if (place.space == kNowhere) return nullptr;
    if (place.space == kScratch) return scratch_ + place.offset;
    if (place.space == kKept) return kept_->data() + place.offset;
    const size_t first = place.space == kInput ? 0 : inputs_.size();
    const void*& found = found_[first + place.number + (place.space == kTotal) * outputs_.size()];
    if (found == nullptr) found = find(place.space, place.number);
    return static_cast<const char*>(found) + place.offset;
  }

  // Whether every output that is to be added to has been.
  bool has_added() const {
    for (size_t index = 0; index < outputs_.size(); ++index) {
      const bool adds = requests_[index] == kAddTo && outputs_[index].shape().Size() > 0;
      if (adds && !found_[inputs_.size() + outputs_.size() + index]) return false;
    }
    return true;
  }

  void finish() {
    buffers_.finish();
    if (kept_) kept_->publish();
  }

 private:
  const void* find(int64_t space, size_t number) {
    if (space == kInput) return buffers_.read(inputs_[number]);
    const mxnet::NDArray& output = outputs_[number];
    const bool temporary = requests_[number] == kNullOp || requests_[number] == kAddTo;
    if (space == kOutput && temporary) return buffers_.discard(output);
    const auto aliases = [&](const mxnet::NDArray& input) { return input.var() == output.var(); };
    const bool aliased = std::any_of(inputs_.begin(), inputs_.end(), aliases);
    return buffers_.write(output, space == kTotal, aliased);
  }

  const Arrays &inputs_, &outputs_;
  const Requests& requests_;
  Buffers buffers_{{}};
  char* scratch_;
  std::unique_ptr<Kept> kept_;
  std::vector<const void*> found_;  // inputs, outputs, totals
};

// oneDNN needs the team size that its primitives were described for.
class Team {
 public:
  explicit Team(int threads) { omp_set_num_threads(threads); }
  ~Team() { omp_set_num_threads(before_); }

 private:
  const int before_ = omp_get_max_threads();
};

}  // namespace

void run_layer(const LayerPass& self, const mxnet::OpStatePtr& handle,
               const mxnet::OpContext& context, const Arrays& inputs, const Requests& requests,
               const Arrays& outputs) {
  if (wants_nothing(requests)) return;
  LayerState& state = handle.get_state<LayerState>();
  if (!self.backward) {
    const bool records = !wants_nothing({requests.begin() + 1, requests.end()});
    state.mode = context.is_train ? kTrainMode : records ? kRecordMode : kInferMode;
  }
  const int64_t chosen = state.routines->chosen[state.mode][self.backward];
  if (chosen < 0) fail(self.layer.name + ": backward needs a forward pass that was run for it");
  const Routine& routine = state.routines->distinct[chosen];

  const Team team(state.threads);
  Run run(routine, inputs, requests, outputs);
  for (const Step& step : routine.steps) {
    if (!run.needs(step.condition)) continue;
    Call call{};
    call.source = step.handle();
    std::transform(step.arrays.begin(), step.arrays.end(), call.arrays,
                   [&](const Place& place) { return run.address(place); });
    step.launch.run(&call, state.threads);
    if (call.status != 0) {
      fail(self.layer.name + ": " + step.launch.failure + " (status " +
           std::to_string(call.status) + ")");
    }
  }
  run.finish();
  if (!run.has_added()) fail(self.layer.name + " cannot add to an array of this dtype");
}

}  // namespace mxpool
