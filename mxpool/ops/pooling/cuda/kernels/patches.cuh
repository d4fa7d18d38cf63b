// The strategy for small windows that slide. A thread loads a patch of sources into registers, and
// computes a patch of targets from it. Every loop unrolls, and the compiler then shares what
// neighbouring targets have in common: each source is decoded once, and each row is reduced once.

// Along one axis, group g has targets from g * kTargets and sources from g * kAdvance + origin.
template <int kTargets_, int kSources_, int kAdvance_, unsigned long long kTaps>
struct Stencil {
  static constexpr int kTargets = kTargets_, kSources = kSources_, kAdvance = kAdvance_;
  static FORCE_INLINE bool gathers(int target, int source) {
    return kTaps >> (target * kSources + source) & 1;
  }
};
using NoAxis = Stencil<1, 1, 1, 1>;

// The places of one group along one axis.
template <class K, int kAxis, class Taps>
struct Strip {
  Place<K> sources[Taps::kSources], targets[Taps::kTargets];

  FORCE_INLINE Strip(const Job& job, const Item& item) {
    const int group = item.group[kAxis], origin = group * Taps::kAdvance + job.axes[kAxis].origin;
#pragma unroll
    for (int s = 0; s < Taps::kSources; ++s) {
      sources[s] = Place<K>::template source<kAxis>(job, origin + s);
    }
#pragma unroll
    for (int t = 0; t < Taps::kTargets; ++t) {
      int first = -1;
#pragma unroll
      for (int s = Taps::kSources - 1; s >= 0; --s) {
        if (Taps::gathers(t, s) && sources[s].exists) first = kAxis < K::kRank ? origin + s : 0;
      }
      targets[t] = Place<K>::template target<kAxis>(job, group * Taps::kTargets + t, first);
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
struct Patches {
  template <class K>
  static FORCE_INLINE void work(const Tile<K>& tile, const Job& job, const Item& item) {
    using Reducer = typename K::Reducer;
    const Strip<K, 0, A> a(job, item);
    const Strip<K, 1, B> b(job, item);
    const Strip<K, 2, C> c(job, item);

    Site<K> sources[A::kSources][B::kSources][C::kSources];
    for_each<A::kSources, B::kSources, C::kSources>([&](int i, int j, int k) {
      const auto place =
          Place<K>::of(item, job.source, job) + a.sources[i] + b.sources[j] + c.sources[k];
      sources[i][j][k] = Site<K>::source(tile, place);
    });

    for_each<A::kTargets, B::kTargets, C::kTargets>([&](int u, int v, int w) {
      const auto place =
          Place<K>::of(item, job.target, job) + a.targets[u] + b.targets[v] + c.targets[w];
      const Site<K> target = Site<K>::target(tile, place);
      typename Reducer::State states[K::kLanes];
#pragma unroll
      for (int lane = 0; lane < K::kLanes; ++lane) {
        states[lane] = fold<Reducer, A>(u, [&](int i) {
          return fold<Reducer, B>(v, [&](int j) {
            return fold<Reducer, C>(w, [&](int k) {
              return Reducer::term(sources[i][j][k].point(lane), target.point(lane));
            });
          });
        });
      }
      target.finish(states);
      if (place.exists) Site<K>::write(tile, place.offset, states);
    });
  }
};
