// Cuts a pass into tiles and items, and gives a strategy the memory of its tile.
//
// A tile is some whole planes, or a band of one plane, so it is one span of each array. A staged
// tile belongs to one block, which moves those spans through shared memory 16 bytes at a time,
// whatever the width of a row. Otherwise a tile is as large as 32-bit offsets allow, and blocks
// share it.
//
// `K` is the recipe: all that a kernel is specialised on. recipe.py writes it.

// One thread's work: a group of targets along each axis, in one vector of channels.
struct Item {
  int plane, group[3], channel;
  int member;  // of the team that shares the item
  bool exists;
};

template <class K>
struct Tile {
  using Word = typename K::Dtype::Word;
  Word *source, *result, *x, *y;
  typename K::Key* argmax;
  bool add, wants_result, wants_argmax;
};

struct Span {
  int begin, end;
};

FORCE_INLINE unsigned phase_of(const void* address) {
  return unsigned(reinterpret_cast<unsigned long long>(address)) % 16;
}

// The part of `count` elements from `start` that is whole, aligned 16-byte vectors.
template <class Word>
FORCE_INLINE Span vectors_in(const Word* start, int count) {
  constexpr int kLanes = 16 / sizeof(Word);
  const int begin = min(int(-phase_of(start) % 16 / sizeof(Word)), count);
  return {begin, begin + ((count - begin) & -kLanes)};
}

// Hands out shared memory. A span lies there as far from a multiple of 16 as in its array.
template <int kThreads>
struct Stage {
  char* next = dynamic_shared_memory();

  template <class Word, class Copy>
  static FORCE_INLINE void move(Word* to, const Word* from, Span body, int count,
                                Copy copy_vector) {
    constexpr int kLanes = 16 / sizeof(Word);
    const int first = body.begin + threadIdx.x * kLanes;
    Word* next_to = to + first;
    const Word* next_from = from + first;
#pragma unroll 1
    for (int left = body.end - first; left > 0; left -= 2 * kThreads * kLanes) {
      copy_vector(next_to, next_from);
      if (left > kThreads * kLanes)
        copy_vector(next_to + kThreads * kLanes, next_from + kThreads * kLanes);
      next_to += 2 * kThreads * kLanes, next_from += 2 * kThreads * kLanes;
    }
    const int odd =
        int(threadIdx.x) < body.begin ? threadIdx.x : threadIdx.x - body.begin + body.end;
    if (odd < count) to[odd] = from[odd];
  }

  template <class Word>
  FORCE_INLINE Word* take(const Word* array, Span span, bool with_contents = true) {
    const Word* const start = array + span.begin;
    const int count = span.end - span.begin;
    Word* const copy = reinterpret_cast<Word*>(next + phase_of(start));
    next += (phase_of(start) + count * unsigned(sizeof(Word)) + 15) & ~15u;
    if (with_contents) {
      move(copy, start, vectors_in(start, count), count,
           [](Word* to, const Word* from) { fetch(to, from); });
    }
    return copy - span.begin;
  }

  template <class Word>
  static FORCE_INLINE void give_back(Word* array, const Word* copy, Span span) {
    Word* const start = array + span.begin;
    const int count = span.end - span.begin;
    move(start, copy + span.begin, vectors_in(start, count), count,
         [](Word* to, const Word* from) { Pack<Word, 16 / sizeof(Word)>::load(from).store(to); });
  }
};

template <class K>
FORCE_INLINE Tile<K> tile_at(const Arrays& arrays, const Job& job, unsigned number) {
  using Word = typename K::Dtype::Word;
  const auto start = [&](const Band& side) {
    return static_cast<unsigned long long>(number) * unsigned(job.tile_planes * side.plane);
  };
  const auto source = start(job.source), target = start(job.target);
  const bool argmax_at_sources = K::Reducer::kReadsArgmax == kSources;
  // Only of two outputs can one be unwanted.
  return {static_cast<Word*>(arrays.source) + source,
          static_cast<Word*>(arrays.result) + target,
          static_cast<Word*>(arrays.x) + target,
          static_cast<Word*>(arrays.y) + source,
          static_cast<typename K::Key*>(arrays.argmax) + (argmax_at_sources ? source : target),
          K::kMayAdd && arrays.add,
          !K::Reducer::kWritesArgmax || arrays.result != nullptr,
          K::Reducer::kWritesArgmax && arrays.argmax != nullptr};
}

// From fastest to slowest: vector in a slice of channels, member, groups, slice, plane.
template <class K>
FORCE_INLINE Item item_at(const Job& job, int index, int planes, int band) {
  Item item{};
  int vector = K::kOneChannel ? 0 : job.width.split(index);
  if (K::kTeams) {
    item.member = index & ((1 << job.team_bits) - 1);
    index >>= job.team_bits;
  }
#pragma unroll
  for (int axis = K::kRank - 1; axis >= 0; --axis) {
    item.group[axis] = job.axes[axis].tile_groups.split(index);
  }
  if (!K::kOneChannel) vector += job.slices.split(index) * job.width.divisor;
  item.group[0] += band * job.axes[0].tile_groups.divisor;
  item.plane = index;
  item.channel = vector * K::kLanes;
  item.exists = item.plane < planes && item.group[0] < job.axes[0].groups &&
                (K::kOneChannel || vector < job.vectors);
  return item;
}

FORCE_INLINE Span span_of(const Band& band, const Extent& axis, int number, int planes) {
  const int first = band.origin + number * band.advance;
  const auto offset = [&](int position) {
    return min(max(position, 0), axis.length) * axis.stride;
  };
  return {offset(first), (planes - 1) * band.plane + offset(first + band.length)};
}

template <class K>
FORCE_INLINE void run_tile(const Arrays& arrays, const Job& job) {
  using Reducer = typename K::Reducer;
  int number = K::kStaged ? blockIdx.x : blockIdx.y;
  const int band = K::kStaged ? job.bands.split(number) : 0;
  const int planes = number == job.last_tile ? job.last_planes : job.tile_planes;
  const Tile<K> tile = tile_at<K>(arrays, job, number);
  const auto work = [&](const Tile<K>& on, int index) {
    const Item item = item_at<K>(job, index, planes, band);
    if (K::kTeams || item.exists) K::Strategy::template work<K>(on, job, item);
  };
  if constexpr (!K::kStaged) return work(tile, blockIdx.x * blockDim.x + threadIdx.x);

  const Span sources = span_of(job.source, job.axes[0].source, band, planes);
  const Span targets = span_of(job.target, job.axes[0].target, band, planes);
  Stage<K::kStageThreads> stage;
  Tile<K> copy = tile;
  copy.source = stage.take(tile.source, sources);
  copy.result = stage.take(tile.result, targets, tile.add);
  if (Reducer::kReadsSaved) {
    copy.x = stage.take(tile.x, targets);
    copy.y = stage.take(tile.y, sources);
  }
  if (Reducer::kReadsArgmax || Reducer::kWritesArgmax) {
    const Span span = Reducer::kReadsArgmax == kSources ? sources : targets;
    copy.argmax = stage.take(tile.argmax, span, Reducer::kReadsArgmax);
  }
  copy.wants_result = true, copy.wants_argmax = Reducer::kWritesArgmax;
  finish_fetching();
#pragma unroll 1
  for (int first = 0; first < planes * job.plane_items; first += K::kStageThreads) {
    work(copy, first + threadIdx.x);
  }
  __syncthreads();
  if (tile.wants_result) stage.give_back(tile.result, copy.result, targets);
  if (tile.wants_argmax) stage.give_back(tile.argmax, copy.argmax, targets);
}
