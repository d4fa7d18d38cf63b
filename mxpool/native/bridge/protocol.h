// Python's planner makes every decision. The bridge asks on the caller's thread and remembers the
// replies, so an operator that was seen before costs no Python, and running one never does.
//
// native/protocol.py explains the encoding and the fields, and checks its declarations against
// these when the bridge is loaded.
#pragma once

#include <cstring>
#include <memory>
#include <tuple>

#include "../abi/abi.h"
#include "replies.h"

#define MXPOOL_FIELDS(...)                        \
  auto fields() { return std::tie(__VA_ARGS__); } \
  static constexpr const char* kFields = #__VA_ARGS__;
#define MXPOOL_ENUM(Name, ...)         \
  enum Name : int64_t { __VA_ARGS__ }; \
  constexpr const char* k##Name##Values = #__VA_ARGS__;

namespace mxpool {

[[noreturn]] inline void fail(const std::string& message) {
  throw dmlc::Error("MXNetError: " + message);
}

using Names = std::vector<std::string>;
using Numbers = std::vector<uint32_t>;
using Lengths = std::vector<int64_t>;

MXPOOL_ENUM(Pass, kInfer, kRecord, kTrain, kBackward, kPredictBackward, kTangent)
MXPOOL_ENUM(Space, kNowhere, kInput, kOutput, kTotal, kScratch, kCache)
MXPOOL_ENUM(When, kAlways, kWanted, kAdded, kOverwritten, kStale)

struct Attribute : Dict::Entry {
  MXPOOL_FIELDS(key, value)
};

struct Signature {
  static constexpr const char* kRequest = "signature";
  Names inputs, outputs;
  uint32_t visible_outputs;
  Numbers auxiliary, differentiable_inputs, differentiable_outputs, saved;
  std::string no_second_order;
  bool quantizable;
  std::vector<Attribute> stock_attributes;
  MXPOOL_FIELDS(inputs, outputs, visible_outputs, auxiliary, differentiable_inputs,
                differentiable_outputs, saved, no_second_order, quantizable, stock_attributes)

  NodeAttrs stock;  // those attributes, once stock's parser has read them
};

struct Shapes {
  static constexpr const char* kRequest = "shapes";
  Numbers arrays;
  std::vector<Lengths> shapes;
  MXPOOL_FIELDS(arrays, shapes)
};

struct Dtypes {
  static constexpr const char* kRequest = "dtypes";
  Ints dtypes;
  MXPOOL_FIELDS(dtypes)
};

struct Resource {
  void (*release)(void*) = nullptr;
  void* address = nullptr;
  size_t bytes;
  MXPOOL_FIELDS(release, address, bytes)

  Resource() = default;
  Resource(const Resource&) = delete;
  ~Resource() {
    if (release) release(address);
  }
};

struct Lazy {
  int (*create)(void** handle, void* argument);
  void* argument;
  void (*destroy)(void* handle);
  MXPOOL_FIELDS(create, argument, destroy)

  mutable std::shared_ptr<void> handle;
};

struct Array {
  Space space;
  size_t number, offset;
  MXPOOL_FIELDS(space, number, offset)
};

struct Call {
  static constexpr size_t kArrays = 8, kScratchBytes = 32 * 512;
  const void* arguments;
  void* handle;
  int64_t add;
  void* stream;
  int64_t threads, status;
  const void* arrays[kArrays];
  int64_t counters[64], arrivals[16];
  void* scratch;
  MXPOOL_FIELDS(arguments, handle, add, stream, threads, status, arrays, counters, arrivals,
                scratch)
};

struct Step {
  void (*entry)(Call*);
  std::string arguments;
  bool parallel;
  std::string failure;
  Resource resource;
  Lazy lazy;
  When when;
  size_t output;
  int branch;
  std::vector<Array> arrays;
  MXPOOL_FIELDS(entry, arguments, parallel, failure, resource, lazy, when, output, branch, arrays)
};

struct Cache {
  size_t bytes;
  std::string description;
  size_t weight;
  Numbers compared;
  MXPOOL_FIELDS(bytes, description, weight, compared)
};

struct Routine {
  int64_t passes, format;
  size_t scratch_bytes;
  std::vector<Cache> caches;
  std::vector<Step> steps;
  MXPOOL_FIELDS(passes, format, scratch_bytes, caches, steps)

  bool serves(Pass pass) const { return passes >> pass & 1; }
};

struct Plan {
  static constexpr const char* kRequest = "plan";
  bool by_stock, brief;
  int threads;
  std::vector<Routine> routines;
  MXPOOL_FIELDS(by_stock, brief, threads, routines)
};

struct DirectCall {
  static constexpr const char* kRequest = "direct_call";
  bool possible;
  Signature signature;
  std::vector<Lengths> shapes;
  Ints dtypes;
  Plan plan;
  MXPOOL_FIELDS(possible, signature, shapes, dtypes, plan)
};

struct Operator;

struct Keywords {
  const nnvm::Op* registered;
  const Operator* op;
  int count;
  const char **keys, **values;
  MXPOOL_FIELDS(registered, op, count, keys, values)
};

struct Results {
  NDArrayHandle first, *all;
  MXPOOL_FIELDS(first, all)
};

// The operator, the arguments, the attributes, and then the request's name.
class Request {
 public:
  explicit Request(const std::string& op) { text_.reserve(256), field(op.c_str()); }
  Request& with(const char* name, int64_t number);
  Request& with(const char* name, const Ints& numbers);
  Request& with(const char* name, const ShapeVector& shapes);
  // The arguments of a plan, but for its passes.
  Request& with_use(const ShapeVector& shapes, const Ints& dtypes, mxnet::Context context);
  // Ends the arguments.
  Request& about(const Dict& attributes);
  Request& attribute(const char* key, const char* value) { return field(key).field(value); }

  // Ends the request with the record's name, and asks the planner unless the reply is remembered.
  // `complete` is applied to a new reply before any other thread can see it.
  template <class Record, class Complete = void (*)(Record&)>
  std::shared_ptr<const Record> ask(Complete complete = [](Record&) {});

 private:
  Request& field(const char* text) { return text_.append(text, std::strlen(text) + 1), *this; }
  // Gives what follows the reply's empty error message.
  const char* send() const;

  std::string text_;
  bool is_plan_ = false;
};

// Sets a reply that stays valid until this thread asks again. It cannot be the return value, which
// ctypes leaves undefined if a signal handler raises on the way into Python.
using Planner = void (*)(const char* request, size_t size, const char** reply);
extern Planner planner;

struct Reader {
  const char* next;
  size_t bytes = 0;  // of memory, that what has been read holds

  template <class Scalar>
  std::enable_if_t<std::is_scalar_v<Scalar>> read(Scalar& value) {
    int64_t number;
    std::memcpy(&number, std::exchange(next, next + sizeof number), sizeof number);
    value = (Scalar)number;
  }
  void read(std::string& text) {
    size_t size;
    read(size);
    text.assign(std::exchange(next, next + size), size);
    bytes += size;
  }
  template <class Item>
  void read(std::vector<Item>& list) {
    size_t size;
    read(size);
    list = std::vector<Item>(size);
    bytes += size * sizeof(Item);
    for (Item& item : list) read(item);
  }
  template <class Record, class = decltype(Record::kFields)>
  void read(Record& record) {
    std::apply([this](auto&... field) { (read(field), ...); }, record.fields());
    if constexpr (std::is_same_v<Record, Resource>) bytes += record.bytes;
  }
};

template <class Record, class Complete>
std::shared_ptr<const Record> Request::ask(Complete complete) {
  field(Record::kRequest);
  if (auto known = recall(text_)) return std::static_pointer_cast<const Record>(std::move(known));
  Reader reader{send()};
  const auto record = std::make_shared<Record>();
  reader.read(*record);
  complete(*record);
  remember(text_, record, sizeof(Record) + reader.bytes);
  return record;
}

}  // namespace mxpool
