#include "launch.h"

namespace mxpool {
namespace {

// Threads that race each make one, and all keep the first.
void* handle_of(const Lazy& lazy) {
  if (lazy.create == nullptr) return nullptr;
  std::shared_ptr<void> known = std::atomic_load(&lazy.handle);
  if (known) return known.get();
  void* made = nullptr;
  if (lazy.create(&made, lazy.argument) != 0) return nullptr;  // which its launch then reports
  const std::shared_ptr<void> own(made, lazy.destroy);
  return std::atomic_compare_exchange_strong(&lazy.handle, &known, own) ? made : known.get();
}

struct alignas(128) Scratch {
  char bytes[Call::kScratchBytes];
};

void prepare(Call& call, const DueStep& due, int threads, void* stream, Scratch& scratch) {
  const Step& step = *due.step;
  call = {step.arguments.data(), handle_of(step.lazy), due.add, stream,
          step.parallel ? threads : 1};
  std::copy(std::begin(due.arrays), std::end(due.arrays), call.arrays);
  call.scratch = &scratch;
}

void run_alone(DueStep& due, void* stream) {
  Scratch scratch;
  Call call;
  prepare(call, due, 1, stream, scratch);
  due.step->entry(&call);
  due.status = call.status;
}

// Each branch on one thread.
void run_branches(DueStep* first, DueStep* end, int threads) {
#pragma omp parallel for num_threads(threads)
  for (int branch = 1; branch <= end[-1].step->branch; ++branch) {
    for (DueStep* due = first; due != end; ++due) {
      if (due->step->branch == branch) run_alone(*due, nullptr);
    }
  }
}

// In one OpenMP region, since a barrier takes half as long as ending one and starting the next.
// The team's first thread prepares each call while the one before it runs, in the place of the
// one before that, which everyone has left.
void run_together(DueStep* first, DueStep* end, int threads) {
  struct alignas(64) Slot : Call {
  } calls[2];
  Scratch scratch;
  const size_t count = end - first;
  prepare(calls[0], *first, threads, nullptr, scratch);
#pragma omp parallel num_threads(threads)
  {
    const bool leads = omp_get_thread_num() == 0;
    for (size_t n = 0; n < count; ++n) {
      const Step& step = *first[n].step;
      const Step* next = n + 1 < count ? first[n + 1].step : nullptr;
      if (leads && n > 0) first[n - 1].status = calls[(n - 1) % 2].status;
      if (leads && next) prepare(calls[(n + 1) % 2], first[n + 1], threads, nullptr, scratch);
      if (leads || step.parallel) step.entry(&calls[n % 2]);
      if (next && (step.parallel || next->parallel)) {
#pragma omp barrier
      }
    }
  }
  end[-1].status = calls[(count - 1) % 2].status;
}

// Not a branch's, nor one with a handle: that calls a library, which starts a team of its own.
bool may_share_team(const DueStep& due) { return due.step->branch == 0 && !due.step->lazy.create; }

}  // namespace

const DueStep* launch(std::vector<DueStep>& steps, int threads, void* stream) {
  DueStep* const stop = steps.data() + steps.size();
  for (DueStep *first = steps.data(), *end; first != stop; first = end) {
    end = first + 1;
    if (first->step->branch > 0) {
      while (end != stop && end->step->branch >= end[-1].step->branch) ++end;
      run_branches(first, end, threads);
    } else if (first->step->parallel && threads > 1) {
      end = std::find_if_not(end, stop, may_share_team);
      run_together(first, end, threads);
    } else {
      run_alone(*first, stream);
    }
    const auto failed = std::find_if(first, end, [](const DueStep& due) { return due.status; });
    if (failed != end) return failed;
  }
  return nullptr;
}

}  // namespace mxpool
