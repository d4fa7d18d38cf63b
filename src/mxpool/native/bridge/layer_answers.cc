#include <algorithm>

#include "layer.h"

namespace mxpool {
namespace {

template <class List>
List numbers(Reply& reply) {
  List list(reply.number());
  for (auto& item : list) item = reply.number();
  return list;
}

Names names(Reply& reply) {
  Names list(reply.number());
  for (auto& name : list) name = reply.bytes();
  return list;
}

Place place(Reply& reply) { return {reply.number(), reply.number(), reply.number()}; }

}  // namespace

Signature::Signature(Reply& reply)
    : inputs(names(reply)),
      outputs(names(reply)),
      auxiliary(numbers<Indices>(reply)),
      saved(numbers<Indices>(reply)) {
  read_stand_in(reply);
}

AllShapes::AllShapes(Reply& reply) : ShapeVector(reply.number()) {
  for (auto& shape : *this) shape = OutputShape(reply).shape;
}

AllDtypes::AllDtypes(Reply& reply) : Ints(numbers<Ints>(reply)) {}

Step::Step(Reply& reply) {
  launch.read(reply);
  create = reinterpret_cast<decltype(create)>(reply.number());
  argument = reinterpret_cast<void*>(reply.number());
  destroy = reinterpret_cast<decltype(destroy)>(reply.number());
  condition = place(reply);
  arrays.resize(reply.number());
  for (auto& array : arrays) array = place(reply);
}

// Threads that race each make one, and all keep the first.
void* Step::handle() const {
  if (create == nullptr) return nullptr;
  std::shared_ptr<void> known = std::atomic_load(&handle_);
  if (known) return known.get();
  void* made = nullptr;
  if (create(&made, argument) != 0) return nullptr;  // which its launch then reports
  const std::shared_ptr<void> own(made, destroy);
  return std::atomic_compare_exchange_strong(&handle_, &known, own) ? made : known.get();
}

Routine::Routine(Reply& reply)
    : scratch_bytes(reply.number()),
      kept_bytes(reply.number()),
      recipe(reply.bytes()),
      weight(reply.number()),
      compared(numbers<Indices>(reply)) {
  for (int64_t left = reply.number(); left > 0; --left) steps.emplace_back(reply);
}

Routines::Routines(Reply& reply) {
  for (int64_t left = reply.number(); left > 0; --left) distinct.emplace_back(reply);
  for (auto& mode : chosen) {
    for (auto& index : mode) index = reply.number();
  }
}

bool Layer::takes(const NodeAttrs& attrs) const {
  return key.empty() || std::count(values.begin(), values.end(), attrs.dict.get(key));
}

std::shared_ptr<const Signature> Layer::describe(const NodeAttrs& attrs) const {
  auto node = ask<Signature>(name, attrs.dict);
  node->parse_with(stock_parse, stock_op);
  return node;
}

}  // namespace mxpool
