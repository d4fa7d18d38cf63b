// What each pool type computes, forward and backward, for one lane:
//
//   state = term(source, target) for each source, combined by extend or merge
//   result = finish(state, target)
//
// A source that lies outside the data has the value kPadding, and must leave a state as it is.

// One lane of a source or of a target.
template <class Number>
struct Element {
  Number value;  // of a source
  Number saved;  // y at a source, and x at a target
  int argmax;
  // An input's argmax code (see geometry.py). An output has that of its first tap in the data.
  int code;
  Conditional<sizeof(Number) == 4, float, double> divisor;  // of an output
  bool has_taps;
};

// Whether an array has an element per source or per target, if a reducer reads it.
enum Side { kNowhere, kSources, kTargets };

// y = sum(x), and dx = sum(dy). The other reducers derive from it, and redefine what differs.
template <class Dtype, class Number>
struct Sum {
  using At = const Element<Number>&;
  struct State {
    Number value;
    int code;
  };

  static constexpr typename Dtype::Word kPadding = 0;
  static constexpr Side kReadsArgmax = kNowhere;
  static constexpr bool kWritesArgmax = false, kReadsSaved = false;

  static FORCE_INLINE State identity() { return {Number(0)}; }
  static FORCE_INLINE State term(At source, At) { return {source.value}; }
  // Combines with a state whose terms all come later in row-major order.
  static FORCE_INLINE State extend(State state, State later) { return {state.value + later.value}; }
  // Combines two states whose terms are in any order.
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
  static constexpr typename Dtype::Word kPadding = Dtype::kMaxIdentity;

  static FORCE_INLINE State identity() { return {Number(Dtype::decode(kPadding))}; }
  static FORCE_INLINE State extend(State state, State later) {
    return {max_or_nan(state.value, later.value)};
  }
  static FORCE_INLINE State merge(State state, State other) { return extend(state, other); }
  static FORCE_INLINE State finish(State state, At target) {
    return {target.has_taps ? state.value : Number(Dtype::decode(Dtype::kLowest))};
  }
};

// As Max, and argmax = the code of the first x that equals y, or -1 if there is no x.
template <class Dtype, class Number>
struct ArgMax : Max<Dtype, Number> {
  INHERIT(Max<Dtype, Number>);
  static constexpr bool kWritesArgmax = true;

  static FORCE_INLINE bool beats(Number a, Number b) { return (b == b) & !(a <= b); }

  static FORCE_INLINE State term(At source, At) { return {source.value, source.code}; }
  static FORCE_INLINE State extend(State state, State later) {
    return beats(later.value, state.value) ? later : state;
  }
  static FORCE_INLINE State merge(State state, State other) {
    return other.code < state.code ? extend(other, state) : extend(state, other);
  }
  // If the maximum is kPadding, every tap ties with the padding, and the first in the data wins.
  static FORCE_INLINE State finish(State state, At target) {
    const int code = state.value == Base::identity().value ? target.code : state.code;
    return {Base::finish(state, target).value, target.has_taps ? code : -1};
  }
};

// dx = sum(dy of the windows whose argmax is this input's code)
template <class Dtype, class Number>
struct MaxGradient : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static constexpr Side kReadsArgmax = kSources;
  static FORCE_INLINE State term(At source, At target) {
    return {source.argmax == target.code ? source.value : Number(0)};
  }
};

// ddy = ddx at the argmax
template <class Dtype, class Number>
struct MaxTangent : Sum<Dtype, Number> {
  INHERIT(Sum<Dtype, Number>);
  static constexpr Side kReadsArgmax = kTargets;
  static FORCE_INLINE State term(At source, At target) {
    return {source.code == target.argmax ? source.value : Number(0)};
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
