// A kernel's arguments. arguments.py has the same structs, and explains their fields.

// The part that changes from call to call: `problem.ARRAYS`, and whether to add to the result.
struct Arrays {
  void *source, *result, *x, *y, *argmax;
  long long add;
};

struct Divider {
  unsigned divisor, multiplier, shift;

  // Replaces `n`, which is below 2**31, by the quotient, and returns the remainder.
  FORCE_INLINE int divmod(int& n) const {
    const unsigned whole = n;
    n = (__umulhi(whole, multiplier) + whole) >> shift;
    return whole - n * divisor;
  }
};

// Along one axis, consecutive targets that all gather the same sources.
struct alignas(16) Run {
  int first_source, sources, first_target, targets;
};

struct Dimension {
  int length, stride;
};

struct AxisArguments {
  const Run* runs;
  const void* divisors;
  Dimension source, target;
  Divider tile_groups;
  int groups, origin, step, code_weight, team_bits;
};

struct BandLayout {
  int plane, origin, advance, length;
};

struct GpuArguments {
  AxisArguments axes[3];
  double divisor;
  BandLayout source, target;
  Divider bands, width, slices;
  int tile_planes, last_tile, last_planes, plane_tasks, vectors, team_bits;
};

struct UnpoolArguments {
  long long columns, channels, pooled, unpooled;
};
