// What each pool type computes, forward and backward, for one lane:
//
//   state = term(source, target) for each source, combined by extend or merge
//   result = finish(state, target)
//
// A source that lies outside the data has the value kAbsent, and must leave a state as it is.

// What a source or a target holds.
template <class Number>
struct Point {
  Number value;  // of a source
  Number saved;  // y at a source, and x at a target
  int argmax;
  // Names an input within its windows. An output has the key of its first tap in the data.
  int key;
  Either<sizeof(Number) == 4, float, double> divisor;  // of an output
  bool has_taps;
};

// Where an array lies, if a reducer uses it.
enum Side { kNowhere, kSources, kTargets };

// y = sum(x), and dx = sum(dy). Other reducers hide the members that differ.
template <class Dtype, class Number>
struct Sum {
  using At = const Point<Number>&;
  struct State {
    Number value;
    int key;
  };

  static constexpr typename Dtype::Word kAbsent = 0;
  static constexpr Side kReadsArgmax = kNowhere;
  static constexpr bool kWritesArgmax = false, kReadsSaved = false;

  static FORCE_INLINE State identity() { return {Number(0)}; }
  static FORCE_INLINE State term(At source, At) { return {source.value}; }
  // With terms that all come later in row-major order.
  static FORCE_INLINE State extend(State state, State later) { return {state.value + later.value}; }
  // With terms in any order.
  static FORCE_INLINE State merge(State state, State other) { return extend(state, other); }
  static FORCE_INLINE State finish(State state, At) { return state; }
};

#define INHERIT(...)            \
  using Base = __VA_ARGS__;     \
  using At = typename Base::At; \
  using State = typename Base::State

// y = sum(x) / divisor
template <class Dtype, class Number>
struct Average : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static FORCE_INLINE State finish(State state, At target) {
    return {quotient<Dtype>(state.value, target.divisor)};
  }
};

// dx = sum(dy / divisor)
template <class Dtype, class Number>
struct AverageGradient : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static FORCE_INLINE State term(At source, At) {
    return {source.value * Number(reciprocal(source.divisor))};
  }
};

// y = max(x), which is NaN if any x is, and the lowest finite value if there is no x.
template <class Dtype, class Number>
struct Max : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static constexpr typename Dtype::Word kAbsent = Dtype::kBottom;

  static FORCE_INLINE State identity() { return {Number(Dtype::decode(kAbsent))}; }
  static FORCE_INLINE State extend(State state, State later) {
    return {max_or_nan(state.value, later.value)};
  }
  static FORCE_INLINE State merge(State state, State other) { return extend(state, other); }
  static FORCE_INLINE State finish(State state, At target) {
    return {target.has_taps ? state.value : Number(Dtype::decode(Dtype::kLowest))};
  }
};

// As Max, and argmax = the key of the first x that equals y, or -1 if there is no x.
template <class Dtype, class Number>
struct ArgMax : Max<Dtype, Number> {
  INHERIT(Max<Dtype, Number>);
  static constexpr bool kWritesArgmax = true;

  static FORCE_INLINE bool beats(Number a, Number b) { return (b == b) & !(a <= b); }

  static FORCE_INLINE State term(At source, At) { return {source.value, source.key}; }
  static FORCE_INLINE State extend(State state, State later) {
    return beats(later.value, state.value) ? later : state;
  }
  static FORCE_INLINE State merge(State state, State other) {
    return other.key < state.key ? extend(other, state) : extend(state, other);
  }
  // If the maximum is kAbsent, every tap ties with the padding, and the first in the data wins.
  static FORCE_INLINE State finish(State state, At target) {
    const int key = state.value == Base::identity().value ? target.key : state.key;
    return {Base::finish(state, target).value, target.has_taps ? key : -1};
  }
};

// dx = sum(dy of the windows whose argmax is this input's key)
template <class Dtype, class Number>
struct MaxGradient : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static constexpr Side kReadsArgmax = kSources;
  static FORCE_INLINE State term(At source, At target) {
    return {source.argmax == target.key ? source.value : Number(0)};
  }
};

// ddy = ddx at the argmax
template <class Dtype, class Number>
struct MaxTangent : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static constexpr Side kReadsArgmax = kTargets;
  static FORCE_INLINE State term(At source, At target) {
    return {source.key == target.argmax ? source.value : Number(0)};
  }
};

// y = the real p-th root of sum(x ** p), for p > 1
template <class Dtype, class Number, int kP>
struct Lp : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static FORCE_INLINE State term(At source, At) { return {power<kP>(source.value)}; }
  static FORCE_INLINE State finish(State state, At) {
    if constexpr (kP == 2)
      return {sqrt(state.value)};
    else
      return {root<kP>(state.value)};
  }
};

// dx = sum(dy * (x / y) ** (p - 1)), over the windows whose y is not 0
template <class Dtype, class Number, int kP>
struct LpGradient : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static constexpr bool kReadsSaved = true;
  static FORCE_INLINE State term(At source, At target) {
    const Number share = power<kP - 1>(target.saved / source.saved);
    return {source.saved == Number(0) ? Number(0) : source.value * share};
  }
};
