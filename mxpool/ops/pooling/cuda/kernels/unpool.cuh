// Max unpooling: y[indices] = x over zeros, and its gradient dx = dy[indices].
//
// Indices are data, so this is the one pass that scatters. A column is one channel of one plane. A
// block owns its columns, and goes down them kBatch positions at a time, which keeps equal indices
// in order with no atomics.

struct Column {
  static constexpr int kBatch = 32, kPerBlock = kMaxThreads / kBatch;

  int row, slot;  // this thread's position in a batch, and its column in the block
  bool exists;
  long long pooled_start, unpooled_start;

  // Neighbouring threads touch neighbouring elements, in either layout.
  FORCE_INLINE Column(const UnpoolArguments& args) {
    row = args.channels == 1 ? threadIdx.x % kBatch : threadIdx.x / kPerBlock;
    slot = args.channels == 1 ? threadIdx.x / kBatch : threadIdx.x % kPerBlock;
    const long long number = static_cast<long long>(blockIdx.x) * kPerBlock + slot;
    const long long plane = number / args.channels, channel = number % args.channels;
    exists = number < args.columns;
    pooled_start = plane * args.pooled * args.channels + channel;
    unpooled_start = plane * args.unpooled * args.channels + channel;
  }

  // Calls visit(present, index, offset in x, offset in y or -1) equally often in every thread of
  // the block, so that it may hold a barrier. Past the end of a column, the index is -1.
  template <class Function>
  FORCE_INLINE void for_each_index(const Arrays& arrays, const UnpoolArguments& args,
                                   Function visit) const {
    for (long long position = row; position - row < args.pooled; position += kBatch) {
      const long long offset = pooled_start + position * args.channels;
      const bool present = exists && position < args.pooled;
      const int index = present ? static_cast<const int*>(arrays.argmax)[offset] : -1;
      const bool in_plane = 0 <= index && index < args.unpooled;
      visit(present, index, offset, in_plane ? unpooled_start + index * args.channels : -1);
    }
  }
};

// Sets the first byte of the result to 1 if an index is neither -1 nor in the plane.
template <class Dtype, class Number>
FORCE_INLINE void check_indices(const Arrays& arrays, const UnpoolArguments& args) {
  Column(args).for_each_index(arrays, args, [&](bool, int index, long long, long long unpooled) {
    if (index != -1 && unpooled < 0) *static_cast<char*>(arrays.result) = 1;
  });
}

template <class Dtype, class Number>
FORCE_INLINE void unpool(const Arrays& arrays, const UnpoolArguments& args) {
  const auto* const x = static_cast<const typename Dtype::Word*>(arrays.source);
  auto* const y = static_cast<typename Dtype::Word*>(arrays.result);
  const Column column(args);
  for (long long position = column.row; column.exists && position < args.unpooled;
       position += Column::kBatch) {
    y[column.unpooled_start + position * args.channels] = 0;
  }
  __shared__ int batch[Column::kPerBlock][Column::kBatch + 1];  // + 1 avoids bank conflicts
  column.for_each_index(arrays, args, [&](bool, int index, long long pooled, long long unpooled) {
    batch[column.slot][column.row] = index;
    __syncthreads();
    bool last = unpooled >= 0;
    for (int row = column.row + 1; row < Column::kBatch; ++row)
      last &= batch[column.slot][row] != index;
    if (last) y[unpooled] = x[pooled];
    __syncthreads();
  });
}

template <class Dtype, class Number>
FORCE_INLINE void unpool_gradient(const Arrays& arrays, const UnpoolArguments& args) {
  using Word = typename Dtype::Word;
  const Word* const dy = static_cast<const Word*>(arrays.source);
  Word* const dx = static_cast<Word*>(arrays.result);
  Column(args).for_each_index(
      arrays, args, [&](bool present, int, long long pooled, long long unpooled) {
        if (!present) return;
        const Word value = unpooled >= 0 ? dy[unpooled] : 0;
        const auto total = [&] {
          return Number(Dtype::decode(dx[pooled])) + Number(Dtype::decode(value));
        };
        dx[pooled] = arrays.add ? Dtype::encode(total()) : value;
      });
}
