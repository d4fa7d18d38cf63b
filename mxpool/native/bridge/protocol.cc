#include "protocol.h"

#include <charconv>
#include <cstdlib>

namespace mxpool {
namespace {

void append_json(std::string& text, int64_t number) {
  char digits[24];
  text.append(digits, std::to_chars(digits, std::end(digits), number).ptr - digits);
}

void append_json(std::string& text, const mxnet::TShape& shape);

template <class List>
void append_list(std::string& text, const List& items) {
  text += '[';
  for (const auto& item : items) append_json(text, item), text += ',';
  if (text.back() == ',') text.pop_back();
  text += ']';
}

void append_json(std::string& text, const mxnet::TShape& shape) {
  mxnet::ndim_is_known(shape) ? append_list(text, shape) : void(text += "null");
}

// For a struct that Python reads or writes in place, where its fields lie matters too.
template <class Struct>
std::string placement() {
  Struct object;
  const auto offset = [&](const auto& field) {
    return ' ' + std::to_string(uintptr_t(&field) - uintptr_t(&object));
  };
  const auto offsets = [&](const auto&... field) { return (offset(field) + ...); };
  return " at" + std::apply(offsets, object.fields()) + " of " + std::to_string(sizeof object);
}

}  // namespace

Planner planner = nullptr;

Request& Request::with(const char* name, int64_t number) {
  return field(name), append_json(text_, number), field("");
}

Request& Request::with(const char* name, const Ints& numbers) {
  return field(name), append_list(text_, numbers), field("");
}

Request& Request::with(const char* name, const ShapeVector& shapes) {
  return field(name), append_list(text_, shapes), field("");
}

Request& Request::with_use(const ShapeVector& shapes, const Ints& dtypes, mxnet::Context context) {
  with("shapes", shapes).with("dtypes", dtypes).with("threads", team_size());
  is_plan_ = true;
  return context.dev_mask() == mshadow::cpu::kDevMask ? field("gpu").field("null")
                                                      : with("gpu", context.dev_id);
}

Request& Request::about(const Dict& attributes) {
  field("");
  // The planner reads this setting itself. Here it keeps apart the plans for each value.
  const char* backend = is_plan_ ? std::getenv("MXPOOL_BACKEND") : nullptr;
  if (backend) attribute("__backend__", backend);
  for (const auto* entry = attributes.first; entry; entry = entry->next) {
    attribute(entry->key.c_str(), entry->value.c_str());
  }
  return *this;
}

const char* Request::send() const {
  const std::string op = text_.c_str();
  Reader reply{nullptr};
  planner(text_.data(), text_.size(), &reply.next);
  if (reply.next == nullptr) throw dmlc::Error("InterruptedError: while mxpool planned " + op);
  std::string error;
  reply.read(error);
  if (!error.empty()) throw dmlc::Error(error);
  return reply.next;
}

// The declarations in protocol.h, one to a line.
MXPOOL_EXPORT const char* mxpool_layouts() {
#define RECORD(Name) #Name ": " + std::string(Name::kFields) + '\n'
#define ENUM(Name) #Name ": " + std::string(k##Name##Values) + '\n'
#define STRUCT(Name) #Name ": " + std::string(Name::kFields) + placement < Name>() + '\n'
  static const std::string text =
      RECORD(Attribute) + RECORD(Signature) + RECORD(Shapes) + RECORD(Dtypes) + RECORD(Resource) +
      RECORD(Lazy) + RECORD(Array) + RECORD(Step) + RECORD(Cache) + RECORD(Routine) + RECORD(Plan) +
      RECORD(DirectCall) + ENUM(Pass) + ENUM(Space) + ENUM(When) + STRUCT(Call) + STRUCT(Keywords) +
      STRUCT(Results) + "scratch: " + std::to_string(Call::kScratchBytes);
  return text.c_str();
}

}  // namespace mxpool
