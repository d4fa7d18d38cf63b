// The strategy for any windows. A task looks up its run of sources in a table per axis, and loops:
//
//   for i, j, k in the runs:  state = extend(state, term(source[i, j, k], target))
//
// A large window is a split reduction: along an axis, thread s of a team of n takes taps s, s + n,
// and so on. The team then merges its states as a binary tree, so always in the same order.
//
// kBatch sources of a row are loaded before any is used. With kRowVectors, a row is contiguous and
// is read 16 bytes at a time. Along kRunAxis, targets with the same sources are computed once.
template <int kBatch, bool kRowVectors, int kRunAxis>
struct TableWalk {
  template <class K>
  struct Walker {
    using Reducer = typename K::Reducer;
    using State = typename Reducer::State;
    static constexpr int kLast = K::kRank - 1;

    const TileArrays<K>& tile;
    const GpuArguments& args;
    Run runs[3];
    int splits[3], teams[3];  // per axis: this thread's split, and how many there are
    Fragment<K> target;
    State states[K::kLanes];

    template <int kAxis>
    FORCE_INLINE Location<K> source(int tap) const {
      const int step = kRowVectors && kAxis == kLast ? 1 : args.axes[kAxis].step;
      Location<K> location =
          Location<K>::template source<kAxis>(args, runs[kAxis].first_source + tap * step);
      location.exists = true;
      return location;
    }

    // Reduces every `step`-th tap of `mine`, in batches of kCount loads of kWidth lanes.
    template <int kWidth, int kCount>
    FORCE_INLINE void reduce_row(const Location<K>& row, Span mine, int step) {
#pragma unroll 1
      for (int first = mine.begin; first < mine.end; first += kCount * step) {
        Fragment<K, kWidth> fragments[kCount];
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          Location<K> location = row + source<kLast>(first + n * step);
          location.exists = n == 0 || first + n * step < mine.end;
          fragments[n] = Fragment<K, kWidth>::source(tile, location);
        }
#pragma unroll
        for (int n = 0; n < kCount * kWidth; ++n) {
          const int lane = n % kWidth % K::kLanes,
                    code_step = kRowVectors ? args.axes[kLast].code_weight : 0;
          const auto element = fragments[n / kWidth].element(n % kWidth, code_step);
          states[lane] =
              Reducer::extend(states[lane], Reducer::term(element, target.element(lane)));
        }
      }
    }

    template <int kAxis>
    FORCE_INLINE void walk(const Location<K>& above) {
      const int taps = runs[kAxis].sources, split = splits[kAxis], team = teams[kAxis];
      if constexpr (kAxis < kLast) {
#pragma unroll 1
        for (int tap = split; tap < taps; tap += team) walk<kAxis + 1>(above + source<kAxis>(tap));
      } else if constexpr (kRowVectors) {
        constexpr int kWidth = 16 / sizeof(*tile.source);
        const Span body = vectors_in(tile.source + (above + source<kLast>(0)).offset, taps);
        reduce_row<1, 1>(above, Span{split, body.begin}, team);
        reduce_row<kWidth, kBatch>(above, Span{body.begin + split * kWidth, body.end},
                                   team * kWidth);
        reduce_row<1, 1>(above, Span{body.end + split, taps}, team);
      } else {
        reduce_row<K::kLanes, kBatch>(above, Span{split, taps}, team);
      }
    }

    // Merges the team's states into that of split 0.
    FORCE_INLINE void combine(int split) {
      constexpr bool kCodes = Reducer::kWritesArgmax;
      __shared__ typename K::Number values[K::kLanes][kMaxThreads];
      __shared__ int codes[K::kLanes][kCodes ? kMaxThreads : 1];
      const int spacing = K::kOneChannel ? 1 : args.width.divisor;
#pragma unroll 1
      for (int half = 1 << args.team_bits >> 1; half > 0; half /= 2) {
        if (half <= split && split < 2 * half) {
#pragma unroll
          for (int lane = 0; lane < K::kLanes; ++lane) {
            values[lane][threadIdx.x] = states[lane].value;
            if (kCodes) codes[lane][threadIdx.x] = states[lane].code;
          }
        }
        __syncthreads();
        if (split < half) {
#pragma unroll
          for (int lane = 0; lane < K::kLanes; ++lane) {
            const int other = threadIdx.x + half * spacing;
            const State part{values[lane][other], kCodes ? codes[lane][other] : 0};
            states[lane] = Reducer::merge(states[lane], part);
          }
        }
      }
      if (K::kStaged) __syncthreads();  // before the next task
    }

    template <int kAxis>
    FORCE_INLINE Location<K> look_up(const Task& task, int& split) {
      if (kAxis >= K::kRank) return {};
      const AxisArguments& axis = args.axes[kAxis];
      const Run run = runs[kAxis] = task.exists ? axis.runs[task.group[kAxis]] : Run{};
      teams[kAxis] = K::kTeams ? 1 << axis.team_bits : 1;
      splits[kAxis] = split & (teams[kAxis] - 1);
      split >>= axis.team_bits;
      return Location<K>::template target<kAxis>(args, run.first_target,
                                                 run.sources ? run.first_source : -1);
    }
  };

  template <class K>
  static FORCE_INLINE void run(const TileArrays<K>& tile, const GpuArguments& args,
                               const Task& task) {
    Walker<K> walker{tile, args};
    int split = task.split;
    Location<K> location =
        Location<K>::start(task, args.target, args) + walker.template look_up<2>(task, split);
    location = location + walker.template look_up<1>(task, split);
    location = location + walker.template look_up<0>(task, split);
    location.exists = task.exists;
    walker.target = Fragment<K>::target(tile, location);
#pragma unroll
    for (auto& state : walker.states) state = K::Reducer::identity();

    walker.template walk<0>(Location<K>::start(task, args.source, args));
    if constexpr (K::kTeams) walker.combine(task.split);
    if (!task.exists || task.split != 0) return;

    walker.target.finish(walker.states);
    if constexpr (kRunAxis < 0) {
      Fragment<K>::write(tile, location.offset, walker.states);
    } else {
      for (int n = 0; n < walker.runs[kRunAxis].targets; ++n) {
        Fragment<K>::write(tile, location.offset + n * args.axes[kRunAxis].target.stride,
                           walker.states);
      }
    }
  }
};
