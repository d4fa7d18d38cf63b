// Max unpooling: y[indices] = x over zeros, and its gradient dx = dy[indices].
//
// Indices are data, so this is the one pass that scatters. A column is one channel of one plane. A
// block owns its columns, and goes down them kBatch positions at a time, which keeps equal indices
// in order with no atomics.

struct UnpoolJob {
  long long columns, channels, pooled, unpooled;  // the last two are positions in a plane
};

struct Column {
  static constexpr int kBatch = 32, kPerBlock = kMaxThreads / kBatch;

  int row, slot;  // this thread's position in a batch, and its column in the block
  bool exists;
  long long pooled_start, unpooled_start;

  // Neighbouring threads touch neighbouring elements, in either layout.
  FORCE_INLINE Column(const UnpoolJob& job) {
    row = job.channels == 1 ? threadIdx.x % kBatch : threadIdx.x / kPerBlock;
    slot = job.channels == 1 ? threadIdx.x / kBatch : threadIdx.x % kPerBlock;
    const long long number = static_cast<long long>(blockIdx.x) * kPerBlock + slot;
    const long long plane = number / job.channels, channel = number % job.channels;
    exists = number < job.columns;
    pooled_start = plane * job.pooled * job.channels + channel;
    unpooled_start = plane * job.unpooled * job.channels + channel;
  }

  // Every thread of the block gets the same number of calls. Past the end, the index is -1.
  template <class Function>
  FORCE_INLINE void for_each_index(const Arrays& arrays, const UnpoolJob& job,
                                   Function visit) const {
    for (long long position = row; position - row < job.pooled; position += kBatch) {
      const long long offset = pooled_start + position * job.channels;
      const bool present = exists && position < job.pooled;
      const int index = present ? static_cast<const int*>(arrays.argmax)[offset] : -1;
      const bool in_plane = 0 <= index && index < job.unpooled;
      visit(present, index, offset, in_plane ? unpooled_start + index * job.channels : -1);
    }
  }
};

// Sets the first byte of the result to 1 if an index is neither -1 nor in the plane.
template <class Dtype, class Number>
FORCE_INLINE void check_indices(const Arrays& arrays, const UnpoolJob& job) {
  Column(job).for_each_index(arrays, job, [&](bool, int index, long long, long long unpooled) {
    if (index != -1 && unpooled < 0) *static_cast<char*>(arrays.result) = 1;
  });
}

template <class Dtype, class Number>
FORCE_INLINE void unpool(const Arrays& arrays, const UnpoolJob& job) {
  const auto* const x = static_cast<const typename Dtype::Word*>(arrays.source);
  auto* const y = static_cast<typename Dtype::Word*>(arrays.result);
  const Column column(job);
  for (long long position = column.row; column.exists && position < job.unpooled;
       position += Column::kBatch) {
    y[column.unpooled_start + position * job.channels] = 0;
  }
  __shared__ int batch[Column::kPerBlock][Column::kBatch + 1];  // the spare one spreads the banks
  column.for_each_index(arrays, job, [&](bool, int index, long long pooled, long long unpooled) {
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
FORCE_INLINE void unpool_gradient(const Arrays& arrays, const UnpoolJob& job) {
  using Word = typename Dtype::Word;
  const Word* const dy = static_cast<const Word*>(arrays.source);
  Word* const dx = static_cast<Word*>(arrays.result);
  Column(job).for_each_index(
      arrays, job, [&](bool present, int, long long pooled, long long unpooled) {
        if (!present) return;
        const Word value = unpooled >= 0 ? dy[unpooled] : 0;
        const auto total = [&] {
          return Number(Dtype::decode(dx[pooled])) + Number(Dtype::decode(value));
        };
        dx[pooled] = arrays.add ? Dtype::encode(total()) : value;
      });
}
