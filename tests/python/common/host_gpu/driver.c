// The calls that mxpool makes to the CUDA driver, for a "GPU" that is the calling thread.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum {
  kInvalidValue = 1,
  kInvalidContext = 201,
  kMaxThreads = 256,
  kStack = 1 << 16,
  kPage = 4096
};

typedef struct {
  struct {
    unsigned x, y;
  } index, block, size;
  char* shared;
} Thread;
typedef void Kernel(void** arguments);

// What the tests look at.
int kernels_run, allocations, waits;
long last_context;
void* last_stream;

__thread Thread thread;
static __thread long context;
static __thread struct Block {
  ucontext_t scheduler, threads[kMaxThreads];
  char finished[kMaxThreads], stacks[kMaxThreads][kStack];
  Kernel* kernel;
  void** arguments;
}* block;

int cuInit(void) { return 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "the host"), 0; }
int cuDeviceGetAttribute(int* value, int attribute) { return *value = attribute == 75 ? 7 : 0, 0; }
int cuDriverGetVersion(int* version) { return *version = 11020, 0; }
int cuDevicePrimaryCtxRetain(long* handle, int device) { return *handle = 100 + device, 0; }
int cuCtxPushCurrent_v2(long handle) { return context = handle, 0; }
int cuCtxPopCurrent_v2(void) { return context = 0; }
int cuStreamCreate(void** stream) { return *stream = &allocations, 0; }
int cuStreamSynchronize(void) { return ++waits, 0; }
int cuMemAlloc_v2(void** data, size_t size) { return ++allocations, *data = malloc(size), 0; }
int cuMemFree_v2(void* data) { return --allocations, free(data), 0; }
int cuMemsetD8Async(void* to, int byte, size_t size) { return memset(to, byte, size), 0; }
int cuMemcpyHtoDAsync_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoHAsync_v2(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }

void __syncthreads(void) { swapcontext(&block->threads[thread.index.x], &block->scheduler); }

static void run_thread(void) {
  block->kernel(block->arguments);
  block->finished[thread.index.x] = 1;
}

// Odd blocks take their threads in reverse, so a missing barrier shows whichever way data flows.
static void run_block(void) {
  const unsigned threads = thread.size.x;
  for (unsigned index = 0; index < threads; ++index) {
    ucontext_t* next = &block->threads[index];
    if (next->uc_link == NULL) getcontext(next);
    next->uc_stack = (stack_t){.ss_sp = block->stacks[index], .ss_size = kStack};
    next->uc_link = &block->scheduler;
    makecontext(next, run_thread, 0);
  }
  for (unsigned finished = 0; finished < threads;) {
    memset(block->finished, 0, threads);
    for (unsigned turn = 0; turn < threads; ++turn) {
      thread.index.x = thread.block.x % 2 ? threads - 1 - turn : turn;
      swapcontext(&block->scheduler, &block->threads[thread.index.x]);
      finished += block->finished[thread.index.x];
    }
    if (finished % threads) abort();  // some threads skipped a barrier
  }
}

int cuLaunchKernel(Kernel* kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   void* stream, void** arguments) {
  if (context == 0) return kInvalidContext;
  if (blocks_x == 0 || blocks_y == 0 || blocks_y > 65535 || blocks_z * threads_y * threads_z != 1 ||
      threads == 0 || threads > kMaxThreads || shared_bytes > 44 << 10) {
    return kInvalidValue;
  }
  ++kernels_run, last_context = context, last_stream = stream;
  if (block == NULL) block = calloc(1, sizeof *block);
  block->kernel = kernel, block->arguments = arguments;
  // Shared memory ends at an inaccessible page, and starts out as rubbish.
  const size_t used = (shared_bytes + 15) & -16, size = (used + kPage - 1) & -kPage;
  char* pages = mmap(NULL, size + kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages, size, PROT_READ | PROT_WRITE);
  thread.shared = pages + size - used, thread.size.x = threads;
  for (thread.block.y = 0; thread.block.y < blocks_y; ++thread.block.y) {
    for (thread.block.x = 0; thread.block.x < blocks_x; ++thread.block.x) {
      memset(thread.shared, 0x7F, used);
      run_block();
    }
  }
  return munmap(pages, size + kPage);
}
