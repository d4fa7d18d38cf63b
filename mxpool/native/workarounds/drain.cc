// MXNet's "ThreadedEngine" drops its queues as soon as no work is pending. Its threads may then
// still be destroying the last operators, which queues the freeing of their arrays and states.
#include "../abi/abi.h"

// Call it when nothing is pending. It returns when every thread has come back for more work.
MXPOOL_EXPORT void mxpool_drain_thread_pool() {
  const mxnet::Context cpu = mxnet::Context::CPU();
  pthread_barrier_t all_here;
  pthread_barrier_init(&all_here, nullptr, mxpool::kPooledEngineThreads + 1);
  const auto meet = [](void*, void* at) {
    pthread_barrier_wait(static_cast<pthread_barrier_t*>(at));
  };
  for (int thread = 0; thread < mxpool::kPooledEngineThreads; ++thread) {
    MXEnginePushSync(meet, &all_here, nullptr, &cpu, nullptr, 0, nullptr, 0);
  }
  meet(nullptr, &all_here);
  pthread_barrier_destroy(&all_here);
}
