// MXNet's "ThreadedEngine" drops its queues as soon as no work is pending. Its threads may then
// still be destroying the last operators, which queues the freeing of their arrays and states.
#include <mxnet/base.h>
#include <mxnet/c_api.h>
#include <pthread.h>

// Call it when nothing is pending. It returns when every thread has come back for more work.
extern "C" __attribute__((visibility("default"))) void mxpool_drain_thread_pool() {
  constexpr int kThreads = 16;  // ThreadedEnginePooled::kNumWorkingThreads
  const mxnet::Context cpu = mxnet::Context::CPU();
  pthread_barrier_t all_here;
  pthread_barrier_init(&all_here, nullptr, kThreads + 1);
  const auto meet = [](void*, void* at) {
    pthread_barrier_wait(static_cast<pthread_barrier_t*>(at));
  };
  for (int thread = 0; thread < kThreads; ++thread) {
    MXEnginePushSync(meet, &all_here, nullptr, &cpu, nullptr, 0, nullptr, 0);
  }
  meet(nullptr, &all_here);
  pthread_barrier_destroy(&all_here);
}
