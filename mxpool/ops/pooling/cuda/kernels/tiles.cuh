// The entry of every pooling kernel: finds a thread's tile and task, and calls the strategy.
//
//   staged:  arrays --16 bytes--> shared memory --> tasks --> shared memory --16 bytes--> arrays
//   direct:  arrays --> tasks --> arrays
//
// A tile is some whole planes, or a band of rows of one, so one contiguous span of each array.
// A staged tile belongs to one block, whose copies are full width whatever the length of a row. A
// direct tile is as large as 32-bit offsets allow, and many blocks share it.
//
// `K` is the kernel key: the types and constants that schedule.py specialises a kernel on.

// What a thread or a team takes at a time: a group of targets per axis, in one vector of channels.
struct Task {
  int plane, group[3], channel;
  int split;  // this thread's number in the team that shares the task's window
  bool exists;
};

template <class K>
struct TileArrays {
  using Word = typename K::Dtype::Word;
  Word *source, *result, *x, *y;
  typename K::Code* argmax;
  bool add, wants_result, wants_argmax;
};

struct Span {
  int begin, end;
};

FORCE_INLINE unsigned misalignment(const void* address) {
  return unsigned(reinterpret_cast<unsigned long long>(address)) % 16;
}

// The part of `count` elements from `start` that is whole, aligned 16-byte vectors.
template <class Word>
FORCE_INLINE Span vectors_in(const Word* start, int count) {
  constexpr int kLanes = 16 / sizeof(Word);
  const int begin = min(int(-misalignment(start) % 16 / sizeof(Word)), count);
  return {begin, begin + ((count - begin) & -kLanes)};
}

// Allocates copies of spans. A copy is misaligned as its span is, so vectors are aligned in both.
template <int kThreads>
struct SharedMemory {
  char* next = dynamic_shared_memory();

  // Copies `count` elements: those of `body` as vectors, and the few around it one per thread.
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
    const int edge =
        int(threadIdx.x) < body.begin ? threadIdx.x : threadIdx.x - body.begin + body.end;
    if (edge < count) to[edge] = from[edge];
  }

  // The result is indexed as `array` is, within `span`.
  template <class Word>
  FORCE_INLINE Word* copy_in(const Word* array, Span span, bool with_contents = true) {
    const Word* const start = array + span.begin;
    const int count = span.end - span.begin;
    Word* const copy = reinterpret_cast<Word*>(next + misalignment(start));
    next += (misalignment(start) + count * unsigned(sizeof(Word)) + 15) & ~15u;
    if (with_contents) {
      move(copy, start, vectors_in(start, count), count,
           [](Word* to, const Word* from) { copy_async(to, from); });
    }
    return copy - span.begin;
  }

  template <class Word>
  static FORCE_INLINE void copy_out(Word* array, const Word* copy, Span span) {
    Word* const start = array + span.begin;
    const int count = span.end - span.begin;
    move(start, copy + span.begin, vectors_in(start, count), count,
         [](Word* to, const Word* from) { Vector<Word, 16 / sizeof(Word)>::load(from).store(to); });
  }
};

template <class K>
FORCE_INLINE TileArrays<K> tile_at(const Arrays& arrays, const GpuArguments& args,
                                   unsigned number) {
  using Word = typename K::Dtype::Word;
  const auto start = [&](const BandLayout& side) {
    return static_cast<unsigned long long>(number) * unsigned(args.tile_planes * side.plane);
  };
  const auto source = start(args.source), target = start(args.target);
  const bool argmax_at_sources = K::Reducer::kReadsArgmax == kSources;
  // A kernel that writes both a result and an argmax may be given null for either.
  return {static_cast<Word*>(arrays.source) + source,
          static_cast<Word*>(arrays.result) + target,
          static_cast<Word*>(arrays.x) + target,
          static_cast<Word*>(arrays.y) + source,
          static_cast<typename K::Code*>(arrays.argmax) + (argmax_at_sources ? source : target),
          K::kMayAdd && arrays.add,
          !K::Reducer::kWritesArgmax || arrays.result != nullptr,
          K::Reducer::kWritesArgmax && arrays.argmax != nullptr};
}

// The digits of `index`, lowest first: vector in a slice of channels, split, groups, slice, plane.
template <class K>
FORCE_INLINE Task task_at(const GpuArguments& args, int index, int planes, int band) {
  Task task{};
  int vector = K::kOneChannel ? 0 : args.width.divmod(index);
  if (K::kTeams) {
    task.split = index & ((1 << args.team_bits) - 1);
    index >>= args.team_bits;
  }
#pragma unroll
  for (int axis = K::kRank - 1; axis >= 0; --axis) {
    task.group[axis] = args.axes[axis].tile_groups.divmod(index);
  }
  if (!K::kOneChannel) vector += args.slices.divmod(index) * args.width.divisor;
  task.group[0] += band * args.axes[0].tile_groups.divisor;
  task.plane = index;
  task.channel = vector * K::kLanes;
  task.exists = task.plane < planes && task.group[0] < args.axes[0].groups &&
                (K::kOneChannel || vector < args.vectors);
  return task;
}

FORCE_INLINE Span span_of(const BandLayout& band, const Dimension& axis, int number, int planes) {
  const int first = band.origin + number * band.advance;
  const auto offset = [&](int position) {
    return min(max(position, 0), axis.length) * axis.stride;
  };
  return {offset(first), (planes - 1) * band.plane + offset(first + band.length)};
}

template <class K>
FORCE_INLINE void run_tile(const Arrays& arrays, const GpuArguments& args) {
  using Reducer = typename K::Reducer;
  int number = K::kStaged ? blockIdx.x : blockIdx.y;
  const int band = K::kStaged ? args.bands.divmod(number) : 0;
  const int planes = number == args.last_tile ? args.last_planes : args.tile_planes;
  const TileArrays<K> tile = tile_at<K>(arrays, args, number);
  const auto run = [&](const TileArrays<K>& on, int index) {
    const Task task = task_at<K>(args, index, planes, band);
    if (K::kTeams || task.exists) K::Strategy::template run<K>(on, args, task);
  };
  if constexpr (!K::kStaged) return run(tile, blockIdx.x * blockDim.x + threadIdx.x);

  const Span sources = span_of(args.source, args.axes[0].source, band, planes);
  const Span targets = span_of(args.target, args.axes[0].target, band, planes);
  SharedMemory<K::kStageThreads> shared;
  TileArrays<K> copy = tile;
  copy.source = shared.copy_in(tile.source, sources);
  copy.result = shared.copy_in(tile.result, targets, tile.add);
  if (Reducer::kReadsSaved) {
    copy.x = shared.copy_in(tile.x, targets);
    copy.y = shared.copy_in(tile.y, sources);
  }
  if (Reducer::kReadsArgmax || Reducer::kWritesArgmax) {
    const Span span = Reducer::kReadsArgmax == kSources ? sources : targets;
    copy.argmax = shared.copy_in(tile.argmax, span, Reducer::kReadsArgmax);
  }
  copy.wants_result = true, copy.wants_argmax = Reducer::kWritesArgmax;
  wait_for_copies();
#pragma unroll 1
  for (int first = 0; first < planes * args.plane_tasks; first += K::kStageThreads) {
    run(copy, first + threadIdx.x);
  }
  __syncthreads();
  if (tile.wants_result) shared.copy_out(tile.result, copy.result, targets);
  if (tile.wants_argmax) shared.copy_out(tile.argmax, copy.argmax, targets);
}
