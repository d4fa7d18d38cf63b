// The binary interface of MXNet 1.9.1's wheels, wherever their own headers do not describe it.
//
// The wheels were built by GCC 4.8.5, whose std::function and std::unordered_map differ from any
// later library's. The mirrors here stand in for the types that contain them. Using the headers'
// nnvm::NodeAttrs, nnvm::Node, Op::set_attr or Op::GetAttr instead is a segfault.
#pragma once

// As the wheels were built, less whatever needs a header that they do not ship. Every source is
// compiled with this file included first.
#define _GLIBCXX_USE_CXX11_ABI 0
#define MXNET_USE_MKLDNN 1
#define MSHADOW_STAND_ALONE 1
#define MSHADOW_USE_F16C 0

// Before mshadow, which would define CHECK in its place as a call to abort().
#include <dmlc/logging.h>
//
#include <mxnet/c_api.h>
#include <mxnet/imperative.h>
#include <mxnet/ndarray.h>
#include <mxnet/op_attr_types.h>
#include <omp.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#define MXPOOL_EXPORT extern "C" __attribute__((visibility("default")))

namespace mxpool {

// std::function. The object is laid out as today, but its invoker takes by-value arguments by
// value, where today's takes them by reference. Copies are shallow, and never destroy the target.
template <class Signature>
struct Function;

template <class Result, class... Args>
struct Function<Result(Args...)> {
  using Target = Result (*)(const void* context, Args...);

  const void* context = nullptr;
  Target target = nullptr;
  bool (*manager)(Function* to, const Function& from, int operation) = nullptr;
  Result (*invoker)(const Function&, Args...) = nullptr;

  explicit operator bool() const { return manager != nullptr; }
  Result operator()(Args... args) const { return invoker(*this, args...); }
};

template <class Context, class Result, class... Args>
Function<Result(Args...)> hook(Result (*target)(const Context&, Args...), const Context& context) {
  using Bound = Function<Result(Args...)>;
  constexpr int kCloneFunctor = 2;
  return {&context, reinterpret_cast<typename Bound::Target>(target),
          [](Bound* to, const Bound& from, int operation) {
            if (operation == kCloneFunctor) to->context = from.context, to->target = from.target;
            return false;
          },
          [](const Bound& self, Args... args) { return self.target(self.context, args...); }};
}

// std::unordered_map<std::string, std::string>: 48 bytes, with its entries in one linked list.
// Only iteration works on one that is built here, which is all that a parameter parser does.
struct Dict {
  struct Entry {
    const Entry* next;
    std::string key, value;
    size_t hash;
  };
  void* buckets = nullptr;
  size_t bucket_count = 0;
  const Entry* first = nullptr;
  size_t size = 0;
  char rehash_policy[16] = {};

  std::string get(const std::string& key, const char* otherwise = "") const {
    for (const Entry* entry = first; entry; entry = entry->next) {
      if (entry->key == key) return entry->value;
    }
    return otherwise;
  }
};

struct NodeAttrs {
  const nnvm::Op* op = nullptr;
  std::string name;
  Dict dict;
  dmlc::any parsed;
  std::vector<std::shared_ptr<void>> subgraphs;
};

struct Node {
  NodeAttrs attrs;
  std::vector<nnvm::NodeEntry> inputs;
  std::vector<nnvm::ObjectPtr> control_deps;
  dmlc::any info;
};

inline Node& mirror(const nnvm::ObjectPtr& node) { return *reinterpret_cast<Node*>(node.get()); }

// Null unless the node is on an autograd tape.
inline const mxnet::OpStatePtr* recorded_state(const Node& node) {
  if (node.info.empty()) return nullptr;
  return &static_cast<const mxnet::Imperative::AGInfo*>(node.info.data_.pheap)->state;
}

// An imperative call keeps its attributes on the stack. A graph's nodes are on the heap.
inline bool is_imperative(const NodeAttrs& attrs) {
  thread_local const auto stack = [] {
    pthread_attr_t thread;
    std::pair<void*, size_t> extent;
    if (pthread_getattr_np(pthread_self(), &thread) != 0) return extent;
    pthread_attr_getstack(&thread, &extent.first, &extent.second);
    pthread_attr_destroy(&thread);
    return extent;
  }();
  const auto offset =
      reinterpret_cast<uintptr_t>(&attrs) - reinterpret_cast<uintptr_t>(stack.first);
  return attrs.name.empty() && offset < stack.second;
}

using Arrays = std::vector<mxnet::NDArray>;
using Blobs = std::vector<mxnet::TBlob>;
using Requests = std::vector<mxnet::OpReqType>;
using Ints = std::vector<int>;
using mxnet::ShapeVector;

// The types of an operator's hooks.
using AnyFunction = Function<void()>;
using Parse = Function<void(NodeAttrs*)>;
using Count = Function<uint32_t(const NodeAttrs&)>;
using Quantize = Function<nnvm::ObjectPtr(const NodeAttrs&)>;
using Resources = Function<std::vector<mxnet::ResourceRequest>(const NodeAttrs&)>;
using InferStorage = Function<bool(const NodeAttrs&, int, mxnet::DispatchMode*, Ints*, Ints*)>;
using CreateState =
    Function<mxnet::OpStatePtr(const NodeAttrs&, mxnet::Context, const ShapeVector&, const Ints&)>;
template <class Self, class List>
using Compute =
    Function<void(const Self&, const mxnet::OpContext&, const List&, const Requests&, const List&)>;

// What the wheels export but declare in no header, or declare inline over code that they hide.
// clang-format off
nnvm::ObjectPtr make_node(const char* op, const std::string& name, const std::vector<nnvm::NodeEntry>* inputs, const Dict* dict, const nnvm::ObjectPtr* forward)
    asm("_ZN5mxnet2op8MakeNodeEPKcRKSsPKSt6vectorIN4nnvm9NodeEntryESaIS7_EEPKSt13unordered_mapISsSsSt4hashISsESt8equal_toISsESaISt4pairIS3_SsEEEPKSt10shared_ptrINS6_4NodeEE");
void* op_registry() asm("_ZN4dmlc8RegistryIN4nnvm2OpEE3GetEv");
nnvm::Op& register_or_get(void* registry, const std::string& name) asm("_ZN4dmlc8RegistryIN4nnvm2OpEE19__REGISTER_OR_GET__ERKSs");
void* openmp() asm("_ZN5mxnet6engine6OpenMP3GetEv");
int recommended_threads(const void* openmp, bool exclude_reserved) asm("_ZNK5mxnet6engine6OpenMP28GetRecommendedOMPThreadCountEb");
void* onednn_stream() asm("_ZN5mxnet12MKLDNNStream3GetEv");
void submit(void* stream, bool release_memory) asm("_ZN5mxnet12MKLDNNStream6SubmitEb");
void reorder(const dnnl::memory* from, const dnnl::memory* to) asm("_ZN5mxnet9ReorderToEPKN4dnnl6memoryES3_");
dnnl::memory::desc descriptor_of(const dnnl::memory*) asm("_ZNK4dnnl6memory8get_descEv");
void* data_of(const dnnl::memory*) asm("_ZNK4dnnl6memory15get_data_handleEv");
extern void* threaded_var_vtable[] asm("_ZTVN5mxnet6engine11ThreadedVarE");
extern void* convolution_selector_vtable[] asm("_ZTVN5mxnet2op20SgMKLDNNConvSelectorE");
bool select_convolution(void* selector, const Node&, const void* inferred) asm("_ZN5mxnet2op20SgMKLDNNConvSelector6SelectERKN4nnvm4NodeERKSt10shared_ptrINS0_8NodeAttrEE");
bool select_follower(void* selector, const Node& node, const Node& next) asm("_ZN5mxnet2op20SgMKLDNNConvSelector12SelectOutputERKN4nnvm4NodeES5_");
extern void* dense_selector_vtable[] asm("_ZTVN5mxnet2op18SgMKLDNNFCSelectorE");
bool select_dense_follower(void* selector, const Node& node, const Node& next) asm("_ZN5mxnet2op18SgMKLDNNFCSelector12SelectOutputERKN4nnvm4NodeES5_");
extern void* per_device_engine_vtable[] asm("_ZTVN5mxnet6engine23ThreadedEnginePerDeviceE");
extern void* pooled_engine_vtable[] asm("_ZTVN5mxnet6engine20ThreadedEnginePooledE");
void push_sync(void* engine, void* function, mxnet::Context, const void* reads, const void* writes, mxnet::FnProperty, int priority, const char* name)
    asm("_ZN5mxnet6engine14ThreadedEngine8PushSyncESt8functionIFvNS_10RunContextEEENS_7ContextERKSt6vectorIPNS0_3VarESaIS9_EESD_NS_10FnPropertyEiPKc");
extern void* cpu_storage_vtable[] asm("_ZTVN5mxnet7storage19NaiveStorageManagerINS0_16CPUDeviceStorageEEE");
void free_on_cpu(void* manager, mxnet::Storage::Handle) asm("_ZN5mxnet7storage19NaiveStorageManagerINS0_16CPUDeviceStorageEE4FreeENS_7Storage6HandleE");
// clang-format on

// Positions in cpu_storage_vtable.
enum { kStorageFree = 3, kStorageReleaseAll = 5 };
// ThreadedEnginePooled::kNumWorkingThreads.
constexpr int kPooledEngineThreads = 16;

inline nnvm::Op& op_named(const std::string& name) { return register_or_get(op_registry(), name); }

// The team that an operator gets.
inline int team_size() { return recommended_threads(openmp(), true); }

// Gives this thread's OpenMP regions, and so MXNet's operators on it, another team for a while.
class Team {
 public:
  explicit Team(int threads) { omp_set_num_threads(threads); }
  ~Team() { omp_set_num_threads(before_); }

 private:
  const int before_ = omp_get_max_threads();
};

// The most threads that MXNet gives an operator, unless OMP_NUM_THREADS is set.
inline int& thread_limit() {
  struct OpenMP {
    bool enabled;
    int thread_max;
  };
  return static_cast<OpenMP*>(openmp())->thread_max;
}

// It is the first word of a mshadow::Stream<gpu>.
inline void* cuda_stream(const mxnet::OpContext& context) {
  return *static_cast<void**>(context.run_ctx.stream);
}

// A node with no operator tells the quantization pass to leave this one in floating point.
inline nnvm::ObjectPtr not_quantized(const NodeAttrs& attrs) {
  nnvm::ObjectPtr nothing = make_node("_copy", attrs.name, nullptr, nullptr, nullptr);
  mirror(nothing).attrs.op = nullptr;
  return nothing;
}

inline void* page_of(void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & -uintptr_t(getpagesize()));
}

// Replaces a method in a class's table. The page may hold other data too, so it stays writable.
template <class Method>
bool override_entry(void** entry, Method* own) {
  if (mprotect(page_of(entry), 1, PROT_READ | PROT_WRITE) != 0) return false;
  *entry = reinterpret_cast<void*>(own);
  return true;
}

template <class Method>
bool override_method(void** vtable, Method* stock, Method* own) {
  constexpr int kMostMethods = 32;
  void** const entry = std::find(vtable, vtable + kMostMethods, reinterpret_cast<void*>(stock));
  return entry != vtable + kMostMethods && override_entry(entry, own);
}

// Whether the work that this thread is running may write to an array that it reads. The engine
// counts a write only when all the operators that it was pushed with are done.
inline bool is_being_written(const mxnet::NDArray& array) {
  struct ThreadedVar {
    void** vtable;
    size_t version;
    std::shared_ptr<void> exception;
    pthread_mutex_t mutex;
    int pending_reads;  // -1 while a writer has it
  };
  const auto* var = reinterpret_cast<const ThreadedVar*>(array.var());
  return var->vtable == threaded_var_vtable + 2 &&
         __atomic_load_n(&var->pending_reads, __ATOMIC_RELAXED) < 0;
}

// Asks for all that copying these arrays and pushing them to the engine reads. A network's pass
// leaves none of it in the cache, and each atomic operation would wait for its own line.
inline void prefetch(const mxnet::NDArray* const* arrays, int count) {
  const auto lines = [](const void* object, size_t bytes) {
    for (size_t offset = 0; offset < bytes + 63; offset += 64) {
      __builtin_prefetch(static_cast<const char*>(object) + offset);
    }
  };
  for (int n = 0; n < count; ++n) lines(arrays[n], sizeof(mxnet::NDArray));
  // The chunk's reference count comes just before it.
  for (int n = 0; n < count; ++n) lines(reinterpret_cast<char*>(arrays[n]->ptr_.get()) - 16, 128);
  for (int n = 0; n < count; ++n) {
    if (!arrays[n]->is_none()) lines(arrays[n]->var(), 96);
  }
}

// Whether the memory belongs to someone else: to NumPy, or to the caller of a hook that takes
// blobs.
inline bool is_borrowed(const mxnet::NDArray& array) { return array.ptr_->static_data; }

// Whether it is one of a graph's temporaries, which take turns at the same memory.
inline bool is_temporary(const mxnet::NDArray& array) { return array.reuse_; }

// The allocation behind an array, if it has none yet. It may be swapped for one of the same size.
inline mxnet::Storage::Handle* allocate_if_new(const mxnet::NDArray& array) {
  const bool is_new = array.ptr_->delay_alloc;
  array.CheckAndAlloc();
  return is_new ? &array.ptr_->shandle : nullptr;
}

// An object that lives as long as the array's memory does. It is stored in the deleter of a
// pointer that the memory holds only to keep MXNet's allocator alive.
template <class Attached>
Attached& attached_to(const mxnet::NDArray& array) {
  struct Deleter {
    std::shared_ptr<mxnet::Storage> allocator;
    Attached attached;
    void operator()(mxnet::Storage*) {}
  };
  auto& holder = array.ptr_->storage_ref_;
  if (!std::get_deleter<Deleter>(holder)) holder.reset(holder.get(), Deleter{holder, {}});
  return std::get_deleter<Deleter>(holder)->attached;
}

// Turns the whole allocation behind a view from a oneDNN format to the default one.
inline void make_storage_plain(const mxnet::NDArray& view) { view.ptr_->Reorder2Default(); }

// A std::function member of an Op, such as attr_parser.
template <class Hook, class Member>
Hook& member(Member& function) {
  static_assert(sizeof(Member) == sizeof(Hook), "not a std::function");
  return reinterpret_cast<Hook&>(function);
}

// An operator's (value, priority) in the table of one attribute; priority 0 means unset. Null if no
// operator has the attribute, as for the GPU's in the CPU wheel.
template <class Value>
std::pair<Value, int>* attribute(const nnvm::Op& op, const char* name) {
  struct OpMap {
    std::string name;
    std::vector<std::pair<Value, int>> entries;
  };
  const dmlc::any* map = nnvm::Op::GetAttrMap(name);
  if (map == nullptr) return nullptr;
  auto& entries = static_cast<OpMap*>(map->data_.pheap)->entries;
  if (entries.size() <= op.index_) entries.resize(op.index_ + 1);
  return &entries[op.index_];
}

template <class Value>
Value get_attribute(const nnvm::Op& op, const char* name) {
  const auto* entry = attribute<Value>(op, name);
  return entry && entry->second ? entry->first : Value();
}

// The old value is not destroyed, so a Function that was read from it stays callable.
template <class Value>
void set_attribute(const nnvm::Op& op, const char* name, const Value& value) {
  if (auto* entry = attribute<Value>(op, name)) *entry = {value, value ? 10 : 0};
}

// Replaces one of an operator's hooks by one that is handed the old one first.
template <class Stock, class Result, class... Args>
bool wrap_attribute(const char* op, const char* name, Result (*own)(const Stock&, Args...)) {
  const Stock& stock = *new Stock(get_attribute<Stock>(op_named(op), name));
  if (stock) set_attribute(op_named(op), name, hook(own, stock));
  return bool(stock);
}

}  // namespace mxpool
