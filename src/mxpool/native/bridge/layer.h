// Layers: operators on any number of plain arrays, whose passes are lists of launches.
// native/layer_answers.py writes what the constructors here read.
#pragma once

#include "operator.h"

namespace mxpool {

using Indices = std::vector<uint32_t>;

// What follows from a node's attributes alone.
struct Signature : StandIn {
  static constexpr char kQuestion = 'D';
  explicit Signature(Reply& reply);

  Names inputs, outputs;
  Indices auxiliary;
  Indices saved;  // what the gradient takes after dy; the outputs are numbered after the inputs
};

// Of the inputs, and then of the outputs.
struct AllShapes : ShapeVector {
  static constexpr char kQuestion = 'S';
  explicit AllShapes(Reply& reply);
};

struct AllDtypes : Ints {
  static constexpr char kQuestion = 'T';
  explicit AllDtypes(Reply& reply);
};

// As in ops/routine.py.
enum Mode { kInferMode, kRecordMode, kTrainMode, kModes };
enum Space { kNowhere, kInput, kOutput, kTotal, kScratch, kKept };

struct Place {
  int64_t space, number, offset;
};

struct Step {
  explicit Step(Reply& reply);
  void* handle() const;  // made on first use

  Launch launch;
  int (*create)(void** handle, void* argument);
  void* argument;
  void (*destroy)(void* handle);
  Place condition;
  std::vector<Place> arrays;

 private:
  mutable std::shared_ptr<void> handle_;
};

struct Routine {
  explicit Routine(Reply& reply);

  size_t scratch_bytes, kept_bytes;
  std::string recipe;  // of the kept memory, which is derived from these inputs
  size_t weight;
  Indices compared;
  std::vector<Step> steps;
};

// What runs for a node on given shapes and dtypes. Nothing, on a GPU.
struct Routines {
  static constexpr char kQuestion = 'P';
  explicit Routines(Reply& reply);

  std::vector<Routine> distinct;
  int64_t chosen[kModes][2];  // forward and backward; -1 for none
};

struct Layer {
  std::string name, backward_name;
  // Where it stands in for an operator of stock's: for the nodes that have one of these values.
  std::string key;
  Names values;
  const nnvm::Op *own, *stock_op;
  Function<void(NodeAttrs*)> stock_parse;
  StockCompute stock_gpu[2];  // forward and backward

  bool takes(const NodeAttrs& attrs) const;
  std::shared_ptr<const Signature> describe(const NodeAttrs& attrs) const;
};

struct LayerState {
  std::shared_ptr<const Signature> node;
  std::shared_ptr<const Routines> routines;
  int threads;  // that they were planned for
  Mode mode;    // of the last forward pass
};

struct LayerPass {
  const Layer& layer;
  bool backward;
};

void run_layer(const LayerPass&, const mxnet::OpStatePtr&, const mxnet::OpContext&,
               const Arrays& inputs, const Requests&, const Arrays& outputs);

// Aligned to a cache line.
std::shared_ptr<char> allocate(size_t bytes);

// The memory that a routine derives from a weight, which lives as long as the weight does.
class Kept {
 public:
  Kept(const Routine& routine, const Arrays& inputs, Buffers& buffers);
  bool is_stale() const { return stale_; }
  char* data() const { return entry_->memory.get(); }
  // Once it has been written, later calls may use it.
  void publish() const;

  struct Entry {
    std::string recipe;
    size_t offset, version;  // of the weight in its storage, and of that storage
    std::vector<std::string> compared;
    std::shared_ptr<char> memory;
  };

 private:
  const mxnet::NDArray& weight_;
  std::shared_ptr<Entry> entry_;
  bool stale_;
};

}  // namespace mxpool
