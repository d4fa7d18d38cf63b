// A kernel's arguments. job.py writes the same structs, and explains their fields.

struct Arrays {
  void *source, *result, *x, *y, *argmax;
  long long add;
};

struct Divider {
  unsigned divisor, multiplier, shift;

  // Divides `n`, which is below 2**31, and returns the remainder.
  FORCE_INLINE int split(int& n) const {
    const unsigned whole = n;
    n = (__umulhi(whole, multiplier) + whole) >> shift;
    return whole - n * divisor;
  }
};

struct alignas(16) Run {
  int first_source, sources, first_target, targets;
};

struct Extent {
  int length, stride;
};

struct Axis {
  const Run* runs;
  const void* divisors;
  Extent source, target;
  Divider tile_groups;
  int groups, origin, step, key_weight, team_bits;
};

struct Band {
  int plane, origin, advance, length;
};

struct Job {
  Axis axes[3];
  double divisor;
  Band source, target;
  Divider bands, width, slices;
  int tile_planes, last_tile, last_planes, plane_items, vectors, team_bits;
};
