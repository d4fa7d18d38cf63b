// The strategy for small sliding windows. A thread loads a register block of sources, and computes
// a group of targets from it. Along one axis, for kernel 3 and stride 2:
//
//   sources   0 1 2 3 4      Stencil<2, 5, 4, 0b11100'00111>
//   target 0  x x x
//   target 1      x x x
//
// Every loop unrolls, so the compiler shares what neighbouring targets have in common: each source
// is decoded once, and each row is reduced once.

// Along one axis, group g has targets from g * kTargets and sources from g * kAdvance + origin.
template <int kTargets_, int kSources_, int kAdvance_, unsigned long long kTaps>
struct Stencil {
  static constexpr int kTargets = kTargets_, kSources = kSources_, kAdvance = kAdvance_;
  static FORCE_INLINE bool gathers(int target, int source) {
    return kTaps >> (target * kSources + source) & 1;
  }
};
using NoAxis = Stencil<1, 1, 1, 1>;

// The sources and targets of one group along one axis.
template <class K, int kAxis, class Taps>
struct AxisLocations {
  Location<K> sources[Taps::kSources], targets[Taps::kTargets];

  FORCE_INLINE AxisLocations(const GpuArguments& args, const Task& task) {
    const int group = task.group[kAxis], origin = group * Taps::kAdvance + args.axes[kAxis].origin;
#pragma unroll
    for (int s = 0; s < Taps::kSources; ++s) {
      sources[s] = Location<K>::template source<kAxis>(args, origin + s);
    }
#pragma unroll
    for (int t = 0; t < Taps::kTargets; ++t) {
      int first = -1;
#pragma unroll
      for (int s = Taps::kSources - 1; s >= 0; --s) {
        if (Taps::gathers(t, s) && sources[s].exists) first = kAxis < K::kRank ? origin + s : 0;
      }
      targets[t] = Location<K>::template target<kAxis>(args, group * Taps::kTargets + t, first);
    }
  }
};

// Combines `state_of(source)` over a target's sources along one axis.
template <class Reducer, class Taps, class Function>
FORCE_INLINE typename Reducer::State fold(int target, Function state_of) {
  typename Reducer::State state = Reducer::identity();
  bool started = false;
#pragma unroll
  for (int s = 0; s < Taps::kSources; ++s) {
    if (!Taps::gathers(target, s)) continue;
    state = started ? Reducer::extend(state, state_of(s)) : state_of(s);
    started = true;
  }
  return state;
}

template <int kI, int kJ, int kK, class Function>
FORCE_INLINE void for_each(Function visit) {
#pragma unroll
  for (int n = 0; n < kI * kJ * kK; ++n) visit(n / (kJ * kK), n / kK % kJ, n % kK);
}

template <class A, class B = NoAxis, class C = NoAxis>
struct Unrolled {
  template <class K>
  static FORCE_INLINE void run(const TileArrays<K>& tile, const GpuArguments& args,
                               const Task& task) {
    using Reducer = typename K::Reducer;
    const AxisLocations<K, 0, A> a(args, task);
    const AxisLocations<K, 1, B> b(args, task);
    const AxisLocations<K, 2, C> c(args, task);

    Fragment<K> sources[A::kSources][B::kSources][C::kSources];
    for_each<A::kSources, B::kSources, C::kSources>([&](int i, int j, int k) {
      const auto location =
          Location<K>::start(task, args.source, args) + a.sources[i] + b.sources[j] + c.sources[k];
      sources[i][j][k] = Fragment<K>::source(tile, location);
    });

    for_each<A::kTargets, B::kTargets, C::kTargets>([&](int u, int v, int w) {
      const auto location =
          Location<K>::start(task, args.target, args) + a.targets[u] + b.targets[v] + c.targets[w];
      const Fragment<K> target = Fragment<K>::target(tile, location);
      typename Reducer::State states[K::kLanes];
#pragma unroll
      for (int lane = 0; lane < K::kLanes; ++lane) {
        states[lane] = fold<Reducer, A>(u, [&](int i) {
          return fold<Reducer, B>(v, [&](int j) {
            return fold<Reducer, C>(w, [&](int k) {
              return Reducer::term(sources[i][j][k].element(lane), target.element(lane));
            });
          });
        });
      }
      target.finish(states);
      if (location.exists) Fragment<K>::write(tile, location.offset, states);
    });
  }
};
