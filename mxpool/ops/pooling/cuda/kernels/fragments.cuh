// How a strategy reads and writes memory. A Location names a source or a target, and a Fragment
// holds in registers what the arrays have there, for one vector of channels:
//
//   location = Location::start(task) + its part along axis 0 + along axis 1 + along axis 2
//   Fragment::source(tile, location).element(lane)  ->  Reducer::term

// Under +, offsets and argmax codes add up, divisors multiply, and a flag must hold on every axis.
template <class K>
struct Location {
  using Divisor = decltype(Element<typename K::Number>::divisor);

  int offset = 0, code = 0;
  Divisor divisor = 1;
  bool exists = true, has_taps = true;

  FORCE_INLINE Location operator+(const Location& other) const {
    return {offset + other.offset, code + other.code, divisor * other.divisor,
            bool(exists & other.exists), bool(has_taps & other.has_taps)};
  }

  // Position 0 of the task's plane, at its first channel.
  static FORCE_INLINE Location start(const Task& task, const BandLayout& side,
                                     const GpuArguments& args) {
    return {task.plane * side.plane + task.channel, 0, K::kOneDivisor ? Divisor(args.divisor) : 1};
  }

  template <int kAxis>
  static FORCE_INLINE Location source(const GpuArguments& args, int position) {
    return along<kAxis>(args, args.axes[kAxis].source, position, position, K::kBackward);
  }

  // `first_source` is the target's first source in the data, or negative if it has none.
  template <int kAxis>
  static FORCE_INLINE Location target(const GpuArguments& args, int position, int first_source) {
    const int input = K::kBackward ? position : first_source;
    Location location = along<kAxis>(args, args.axes[kAxis].target, position, input, !K::kBackward);
    location.has_taps = first_source >= 0;
    return location;
  }

  template <int kAxis>
  static FORCE_INLINE Location along(const GpuArguments& args, Dimension dimension, int position,
                                     int input, bool is_output) {
    if (kAxis >= K::kRank) return {};
    const AxisArguments& axis = args.axes[kAxis];
    const int stride = K::kOneChannel && kAxis == K::kRank - 1 ? 1 : dimension.stride;
    Location location{position * stride, input * axis.code_weight};
    location.exists = unsigned(position) < unsigned(dimension.length);
    if (!K::kOneDivisor && is_output && location.exists) {
      location.divisor = static_cast<const Divisor*>(axis.divisors)[position];
    }
    return location;
  }
};

template <class K, int kLanes = K::kLanes>
struct Fragment {
  using Reducer = typename K::Reducer;
  using Number = typename K::Number;
  using State = typename Reducer::State;
  using Words = Vector<typename K::Dtype::Word, kLanes>;
  using Codes = Vector<typename K::Code, kLanes>;

  Location<K> location;
  Words value, saved;
  Codes argmax;

  static FORCE_INLINE Fragment source(const TileArrays<K>& tile, const Location<K>& at) {
    Fragment fragment{at, Words::load(tile.source + at.offset, at.exists, Reducer::kPadding)};
    fragment.load_others(tile.y, tile.argmax, kSources);
    return fragment;
  }

  static FORCE_INLINE Fragment target(const TileArrays<K>& tile, const Location<K>& at) {
    Fragment fragment{at};
    fragment.load_others(tile.x, tile.argmax, kTargets);
    return fragment;
  }

  FORCE_INLINE void load_others(const typename K::Dtype::Word* x_or_y,
                                const typename K::Code* codes, Side side) {
    if (Reducer::kReadsSaved) saved = Words::load(x_or_y + location.offset, location.exists);
    if (Reducer::kReadsArgmax == side)
      argmax = Codes::load(codes + location.offset, location.exists);
  }

  // A stored argmax may be only the low byte of a code, so a code to compare with it is cut too.
  FORCE_INLINE Element<Number> element(int lane, int code_step = 0) const {
    const int code = location.code + lane * code_step;
    return {Number(K::Dtype::decode(value[lane])),
            Number(K::Dtype::decode(saved[lane])),
            int(typename K::Code(argmax[lane])),
            Reducer::kReadsArgmax ? int(typename K::Code(code)) : code,
            location.divisor,
            location.has_taps};
  }

  FORCE_INLINE void finish(State (&states)[kLanes]) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      states[lane] = Reducer::finish(states[lane], element(lane));
  }

  static FORCE_INLINE void write(const TileArrays<K>& tile, int offset,
                                 const State (&states)[kLanes]) {
    const Words old = Words::load(tile.result + offset, tile.add);
    const auto result = [&](int lane) {
      const Number value = states[lane].value;
      return K::Dtype::encode(tile.add ? value + Number(K::Dtype::decode(old[lane])) : value);
    };
    if (tile.wants_result) Words::of(result).store(tile.result + offset);
    if (tile.wants_argmax) {
      Codes::of([&](int lane) { return states[lane].code; }).store(tile.argmax + offset);
    }
  }
};
