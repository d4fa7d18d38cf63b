#include "answers.h"

#include <charconv>
#include <cstdlib>

namespace mxpool {

Oracle oracle = nullptr;

Description::Description(Reply& reply) {
  output_names.resize(reply.number());
  for (auto& name : output_names) name = reply.bytes();
  visible_outputs = reply.number();
  argmax_dtype = reply.number();
  saved = reply.number();
  needed = reply.number();
  quantizable = reply.number();
  twice_differentiable = reply.number();
  read_stand_in(reply);
}

void StandIn::read_stand_in(Reply& reply) {
  stock_entries.resize(reply.number());
  for (auto& entry : stock_entries) {
    entry.key = reply.bytes();
    entry.value = reply.bytes();
    entry.next = std::exchange(stock.dict.first, &entry);
  }
  stock.dict.size = stock_entries.size();
}

void StandIn::parse_with(const Function<void(NodeAttrs*)>& parse, const nnvm::Op* op) const {
  if (!parse || !stock.parsed.empty()) return;
  stock.op = op;
  parse(&stock);
}

OutputShape::OutputShape(Reply& reply) : shape(reply.number(), -1) {
  for (auto& length : shape) length = reply.number();
}

Plan::Plan(Reply& reply) {
  brief = reply.number();
  launches.resize(reply.number());
  for (auto& launch : launches) {
    launch.pass = reply.number();
    launch.inner = reply.number();
    launch.read(reply);
  }
}

void Launch::read(Reply& reply) {
  can_add = reply.number();
  max_threads = reply.number();
  entry = reinterpret_cast<void (*)(Call*)>(reply.number());
  job = reply.bytes();
  failure = reply.bytes();
  const auto release = reinterpret_cast<void (*)(void*)>(reply.number());
  void* const owned = reinterpret_cast<void*>(reply.number());
  if (release) resource.reset(owned, release);
}

void Launch::run(Call* call, int64_t threads) const {
  alignas(128) char scratch[32 * 512];
  call->job = job.data();
  call->scratch = scratch;
  call->threads = std::min(max_threads, threads);
  if (call->threads == 1) return entry(call);
#pragma omp parallel num_threads(call->threads)
  entry(call);
}

const Launch* Plan::find(Pass pass, int64_t inner, bool add) const {
  for (const auto& launch : launches) {
    if (launch.pass == pass && launch.inner == inner && (launch.can_add || !add)) return &launch;
  }
  return nullptr;
}

bool is_recording() {
  bool recording = false;
  MXAutogradIsRecording(&recording);
  return recording;
}

const char* purpose(const NodeAttrs& attrs) {
  return !is_imperative(attrs) ? "graph" : is_recording() ? "training" : "inference";
}

namespace {

template <class Numbers>
void append(std::string& text, const Numbers& numbers) {
  for (const int64_t number : numbers) {
    char digits[24];
    char* end = std::to_chars(digits, std::end(digits), number).ptr;
    *end++ = ' ';
    text.append(digits, end - digits);
  }
}

void append(std::string& text, const mxnet::ShapeVector& shapes) {
  for (const auto& shape : shapes) {
    if (mxnet::ndim_is_known(shape)) append(text, shape);
    text += ',';
  }
}

template <class Items>
std::string text_of(const Items& items) {
  std::string text;
  text.reserve(64);
  append(text, items);
  return text;
}

}  // namespace

std::string to_text(const mxnet::ShapeVector& shapes) { return text_of(shapes); }
std::string to_text(const std::vector<int>& dtypes) { return text_of(dtypes); }

std::string to_text(const mxnet::ShapeVector& shapes, const std::vector<int>& dtypes,
                    mxnet::Context context) {
  std::string text = text_of(shapes);
  append(text += ';', dtypes);
  const bool on_cpu = context.dev_mask() == mshadow::cpu::kDevMask;
  const char* backend = std::getenv("MXPOOL_BACKEND");
  (text += ';') += on_cpu ? "cpu" : std::to_string(context.dev_id);
  (text += ';') += backend ? backend : "";
  return text;
}

}  // namespace mxpool
