// How a strategy reaches memory. A Place says where, and a Site holds what is there in each lane.

// The sum of one Place per axis is a place in the tile.
template <class K>
struct Place {
  using Divisor = decltype(Point<typename K::Number>::divisor);

  int offset = 0, key = 0;
  Divisor divisor = 1;
  bool exists = true, has_taps = true;

  FORCE_INLINE Place operator+(const Place& other) const {
    return {offset + other.offset, key + other.key, divisor * other.divisor,
            bool(exists & other.exists), bool(has_taps & other.has_taps)};
  }

  // Where an item's plane starts.
  static FORCE_INLINE Place of(const Item& item, const Band& side, const Job& job) {
    return {item.plane * side.plane + item.channel, 0, K::kEven ? Divisor(job.divisor) : 1};
  }

  template <int kAxis>
  static FORCE_INLINE Place source(const Job& job, int position) {
    return along<kAxis>(job, job.axes[kAxis].source, position, position, K::kBackward);
  }

  // `first_source` is its first in the data, or negative if it has none.
  template <int kAxis>
  static FORCE_INLINE Place target(const Job& job, int position, int first_source) {
    const int input = K::kBackward ? position : first_source;
    Place place = along<kAxis>(job, job.axes[kAxis].target, position, input, !K::kBackward);
    place.has_taps = first_source >= 0;
    return place;
  }

  template <int kAxis>
  static FORCE_INLINE Place along(const Job& job, Extent extent, int position, int input,
                                  bool is_output) {
    if (kAxis >= K::kRank) return {};
    const Axis& axis = job.axes[kAxis];
    const int stride = K::kOneChannel && kAxis == K::kRank - 1 ? 1 : extent.stride;
    Place place{position * stride, input * axis.key_weight};
    place.exists = unsigned(position) < unsigned(extent.length);
    if (!K::kEven && is_output && place.exists) {
      place.divisor = static_cast<const Divisor*>(axis.divisors)[position];
    }
    return place;
  }
};

template <class K, int kLanes = K::kLanes>
struct Site {
  using Reducer = typename K::Reducer;
  using Number = typename K::Number;
  using State = typename Reducer::State;
  using Words = Pack<typename K::Dtype::Word, kLanes>;
  using Keys = Pack<typename K::Key, kLanes>;

  Place<K> place;
  Words value, saved;
  Keys argmax;

  static FORCE_INLINE Site source(const Tile<K>& tile, const Place<K>& at) {
    Site site{at, Words::load(tile.source + at.offset, at.exists, Reducer::kAbsent)};
    site.load_others(tile.y, tile.argmax, kSources);
    return site;
  }

  static FORCE_INLINE Site target(const Tile<K>& tile, const Place<K>& at) {
    Site site{at};
    site.load_others(tile.x, tile.argmax, kTargets);
    return site;
  }

  FORCE_INLINE void load_others(const typename K::Dtype::Word* x_or_y, const typename K::Key* keys,
                                Side side) {
    if (Reducer::kReadsSaved) saved = Words::load(x_or_y + place.offset, place.exists);
    if (Reducer::kReadsArgmax == side) argmax = Keys::load(keys + place.offset, place.exists);
  }

  // A key is compared with an argmax as that was stored.
  FORCE_INLINE Point<Number> point(int lane, int key_step = 0) const {
    const int key = place.key + lane * key_step;
    return {Number(K::Dtype::decode(value[lane])),
            Number(K::Dtype::decode(saved[lane])),
            int(typename K::Key(argmax[lane])),
            Reducer::kReadsArgmax ? int(typename K::Key(key)) : key,
            place.divisor,
            place.has_taps};
  }

  FORCE_INLINE void finish(State (&states)[kLanes]) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      states[lane] = Reducer::finish(states[lane], point(lane));
  }

  static FORCE_INLINE void write(const Tile<K>& tile, int offset, const State (&states)[kLanes]) {
    const Words old = Words::load(tile.result + offset, tile.add);
    const auto result = [&](int lane) {
      const Number value = states[lane].value;
      return K::Dtype::encode(tile.add ? value + Number(K::Dtype::decode(old[lane])) : value);
    };
    if (tile.wants_result) Words::of(result).store(tile.result + offset);
    if (tile.wants_argmax) {
      Keys::of([&](int lane) { return states[lane].key; }).store(tile.argmax + offset);
    }
  }
};
