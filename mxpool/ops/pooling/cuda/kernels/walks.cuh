// The strategy for any windows. An item looks its sources up in a table per axis, and walks them.
// A team of threads shares a large window, and combines its parts in a fixed order.
//
// kBatch sources of a row are loaded before any is used. With kAlong, a row is contiguous and is
// read 16 bytes at a time. Along kRunAxis, targets with the same sources are computed once.
template <int kBatch, bool kAlong, int kRunAxis>
struct Walks {
  template <class K>
  struct Walker {
    using Reducer = typename K::Reducer;
    using State = typename Reducer::State;
    static constexpr int kLast = K::kRank - 1;

    const Tile<K>& tile;
    const Job& job;
    Run runs[3];
    int members[3], teams[3];
    Site<K> target;
    State states[K::kLanes];

    template <int kAxis>
    FORCE_INLINE Place<K> source(int tap) const {
      const int step = kAlong && kAxis == kLast ? 1 : job.axes[kAxis].step;
      Place<K> place = Place<K>::template source<kAxis>(job, runs[kAxis].first_source + tap * step);
      place.exists = true;
      return place;
    }

    // Takes taps from `mine.begin` in steps of `step`, each kWidth lanes wide.
    template <int kWidth, int kCount>
    FORCE_INLINE void take(const Place<K>& row, Span mine, int step) {
#pragma unroll 1
      for (int first = mine.begin; first < mine.end; first += kCount * step) {
        Site<K, kWidth> sites[kCount];
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          Place<K> place = row + source<kLast>(first + n * step);
          place.exists = n == 0 || first + n * step < mine.end;
          sites[n] = Site<K, kWidth>::source(tile, place);
        }
#pragma unroll
        for (int n = 0; n < kCount * kWidth; ++n) {
          const int lane = n % kWidth % K::kLanes,
                    key_step = kAlong ? job.axes[kLast].key_weight : 0;
          const auto point = sites[n / kWidth].point(n % kWidth, key_step);
          states[lane] = Reducer::extend(states[lane], Reducer::term(point, target.point(lane)));
        }
      }
    }

    template <int kAxis>
    FORCE_INLINE void walk(const Place<K>& above) {
      const int taps = runs[kAxis].sources, member = members[kAxis], team = teams[kAxis];
      if constexpr (kAxis < kLast) {
#pragma unroll 1
        for (int tap = member; tap < taps; tap += team) walk<kAxis + 1>(above + source<kAxis>(tap));
      } else if constexpr (kAlong) {
        constexpr int kWidth = 16 / sizeof(*tile.source);
        const Span body = vectors_in(tile.source + (above + source<kLast>(0)).offset, taps);
        take<1, 1>(above, Span{member, body.begin}, team);
        take<kWidth, kBatch>(above, Span{body.begin + member * kWidth, body.end}, team * kWidth);
        take<1, 1>(above, Span{body.end + member, taps}, team);
      } else {
        take<K::kLanes, kBatch>(above, Span{member, taps}, team);
      }
    }

    // Leaves the team's result with member 0.
    FORCE_INLINE void combine(int member) {
      constexpr bool kKeys = Reducer::kWritesArgmax;
      __shared__ typename K::Number values[K::kLanes][kMaxThreads];
      __shared__ int keys[K::kLanes][kKeys ? kMaxThreads : 1];
      const int spacing = K::kOneChannel ? 1 : job.width.divisor;
#pragma unroll 1
      for (int half = 1 << job.team_bits >> 1; half > 0; half /= 2) {
        if (half <= member && member < 2 * half) {
#pragma unroll
          for (int lane = 0; lane < K::kLanes; ++lane) {
            values[lane][threadIdx.x] = states[lane].value;
            if (kKeys) keys[lane][threadIdx.x] = states[lane].key;
          }
        }
        __syncthreads();
        if (member < half) {
#pragma unroll
          for (int lane = 0; lane < K::kLanes; ++lane) {
            const int other = threadIdx.x + half * spacing;
            const State part{values[lane][other], kKeys ? keys[lane][other] : 0};
            states[lane] = Reducer::merge(states[lane], part);
          }
        }
      }
      if (K::kStaged) __syncthreads();  // before the next item
    }

    template <int kAxis>
    FORCE_INLINE Place<K> look_up(const Item& item, int& member) {
      if (kAxis >= K::kRank) return {};
      const Axis& axis = job.axes[kAxis];
      const Run run = runs[kAxis] = item.exists ? axis.runs[item.group[kAxis]] : Run{};
      teams[kAxis] = K::kTeams ? 1 << axis.team_bits : 1;
      members[kAxis] = member & (teams[kAxis] - 1);
      member >>= axis.team_bits;
      return Place<K>::template target<kAxis>(job, run.first_target,
                                              run.sources ? run.first_source : -1);
    }
  };

  template <class K>
  static FORCE_INLINE void work(const Tile<K>& tile, const Job& job, const Item& item) {
    Walker<K> walker{tile, job};
    int member = item.member;
    Place<K> place = Place<K>::of(item, job.target, job) + walker.template look_up<2>(item, member);
    place = place + walker.template look_up<1>(item, member);
    place = place + walker.template look_up<0>(item, member);
    place.exists = item.exists;
    walker.target = Site<K>::target(tile, place);
#pragma unroll
    for (auto& state : walker.states) state = K::Reducer::identity();

    walker.template walk<0>(Place<K>::of(item, job.source, job));
    if constexpr (K::kTeams) walker.combine(item.member);
    if (!item.exists || item.member != 0) return;

    walker.target.finish(walker.states);
    if constexpr (kRunAxis < 0) {
      Site<K>::write(tile, place.offset, walker.states);
    } else {
      for (int n = 0; n < walker.runs[kRunAxis].targets; ++n) {
        Site<K>::write(tile, place.offset + n * job.axes[kRunAxis].target.stride, walker.states);
      }
    }
  }
};
