// Python makes every decision. The bridge asks on the caller's thread and remembers the answers,
// so an operator that was seen before costs no Python, and running one never does.
// answers.py writes what the constructors here read.
#pragma once

#include <cstring>
#include <memory>
#include <unordered_map>

#include "abi.h"

namespace mxpool {

// Sets a reply that stays valid until this thread asks again. It cannot be the return value, which
// ctypes leaves undefined if a signal handler raises on the way into Python.
using Oracle = void (*)(const char* question, size_t size, const char** reply);
extern Oracle oracle;

[[noreturn]] inline void fail(const std::string& message) {
  throw dmlc::Error("MXNetError: " + message);
}

// A reply is a sequence of 64-bit numbers, and of byte strings that each follow their length.
class Reply {
 public:
  explicit Reply(const char* data) : start_(data), next_(data) {}
  int64_t number() {
    int64_t value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  }
  std::string bytes() {
    const size_t size = number();
    return {take(size), size};
  }
  size_t bytes_read() const { return next_ - start_; }

 private:
  const char* take(size_t size) { return std::exchange(next_, next_ + size); }
  const char *start_, *next_;
};

// The arrays of a forward pass, in the order of Call's fields.
enum Array { kX, kY, kArgmax, kArrays };

// The nearest node that stock understands, for its parser and its GPU code.
struct StandIn {
  void read_stand_in(Reply& reply);
  // Stock's quantization and GPU code read attrs.parsed, so it stays stock's own struct.
  void parse_with(const Function<void(NodeAttrs*)>& parse, const nnvm::Op* op) const;

  std::vector<Dict::Entry> stock_entries;
  mutable NodeAttrs stock;
};

// What follows from a node's attributes alone.
struct Description : StandIn {
  static constexpr char kQuestion = 'd';
  explicit Description(Reply& reply);

  int64_t visible_outputs;
  int64_t argmax_dtype;
  int64_t saved;   // bit i: the gradient takes Array i, after dy
  int64_t needed;  // those of them that it reads on the CPU
  bool quantizable, twice_differentiable;
  std::vector<std::string> output_names;
};

struct OutputShape {
  static constexpr char kQuestion = 's';
  explicit OutputShape(Reply& reply);

  mxnet::TShape shape;
};

// As in ops/plan.py and ops/launch.py.
enum Pass { kInfer, kTrain, kBackward, kTangent };

struct Call {
  const void *job, *source;
  void* result;
  const void* forward[kArrays];
  int64_t add;
  void* stream;
  int64_t threads, status;
  const void* arrays[8];
  int64_t counters[65], arrivals[16];
  void* scratch;
};

struct Launch {
  void read(Reply& reply);
  // On at most this many of MXNet's threads.
  void run(Call* call, int64_t threads) const;

  int64_t pass;
  // The channels that lie side by side in its arrays, or on a GPU their alignment in bytes.
  // 0 for an array in its own layout, at any address.
  int64_t inner;
  bool can_add;
  int64_t max_threads;
  void (*entry)(Call*);
  std::string job;
  std::string failure;             // what a status from it means
  std::shared_ptr<void> resource;  // released with the last plan that holds it
};

// What runs for a node on given shapes and dtypes. Nothing, if the data is empty, or if
// stock's GPU code is to run.
struct Plan {
  static constexpr char kQuestion = 'p';
  explicit Plan(Reply& reply);
  const Launch* find(Pass pass, int64_t inner, bool add) const;

  bool brief;
  std::vector<Launch> launches;
};

// All that an imperative call needs, if it is not to be differentiated.
struct Inference {
  static constexpr char kQuestion = 'i';
  explicit Inference(Reply& reply) : node(reply), output(reply), plan(reply) {}

  Description node;
  OutputShape output;
  Plan plan;
};

bool is_recording();
// What a plan is for. An imperative call is known to be differentiated or not; a graph is not.
const char* purpose(const NodeAttrs& attrs);
std::string to_text(const mxnet::ShapeVector& shapes);
std::string to_text(const std::vector<int>& dtypes);
// The shapes, dtypes, device and preferred backend of one use of a node.
std::string to_text(const mxnet::ShapeVector&, const std::vector<int>& dtypes, mxnet::Context);

// A letter, an operator, a context, and then each attribute's name and value. A zero ends each.
struct Question {
  Question(char kind, const std::string& op, const std::string& context) : op(op) {
    const char letter[] = {kind, '\0'};
    text.reserve(256);
    add(letter), add(op.c_str()), add(context.c_str());
  }
  void add(const char* field) { text.append(field, std::strlen(field) + 1); }

  const std::string& op;
  std::string text;
};

// Each thread has its own memory of answers, so there is no lock for a fork to inherit. Whoever
// still holds an answer keeps it when that memory is cleared.
template <class Answer>
std::shared_ptr<const Answer> ask(const Question& question) {
  constexpr size_t kMaxAnswers = 1024, kMaxBytes = 64 << 20;
  thread_local std::unordered_map<std::string, std::shared_ptr<const Answer>> known;
  thread_local size_t known_bytes = 0;

  const auto found = known.find(question.text);
  if (found != known.end()) return found->second;

  const char* data = nullptr;
  oracle(question.text.data(), question.text.size(), &data);
  if (data == nullptr) throw dmlc::Error("InterruptedError: while mxpool planned " + question.op);
  Reply reply(data);
  const std::string error = reply.bytes();
  if (!error.empty()) throw dmlc::Error(error);
  auto answer = std::make_shared<const Answer>(reply);
  known_bytes += reply.bytes_read();
  if (known.size() >= kMaxAnswers || known_bytes > kMaxBytes) {
    known.clear();
    known_bytes = reply.bytes_read();
  }
  return known[question.text] = answer;
}

template <class Answer>
std::shared_ptr<const Answer> ask(const std::string& op, const Dict& attributes,
                                  const std::string& context = "") {
  Question question(Answer::kQuestion, op, context);
  for (const auto* entry = attributes.first; entry; entry = entry->next) {
    question.add(entry->key.c_str()), question.add(entry->value.c_str());
  }
  return ask<Answer>(question);
}

}  // namespace mxpool
