// The dtypes, vectors of them that move with one instruction, and arithmetic.

template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Conditional = typename Choice<kFirst, First, Second>::Type;

template <int kBytes>
using Bits = Conditional<kBytes == 1, unsigned char,
                         Conditional<kBytes == 2, unsigned short,
                                     Conditional<kBytes == 4, unsigned, unsigned long long>>>;

template <class To, class From>
FORCE_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A dtype is stored as Word. No value is below kMaxIdentity, and no finite one below kLowest.

struct float16 {
  using Word = unsigned short;
  static constexpr Word kMaxIdentity = 0xFC00, kLowest = 0xFBFF;
  template <class Unsigned>
  static FORCE_INLINE Float decode(Unsigned bits) {
    return half_to_float(bits);
  }
  template <class Number>
  static FORCE_INLINE Word encode(Number value) {
    return float_to_half(float(Float(value)));
  }
};

struct bfloat16 {
  using Word = unsigned short;
  static constexpr Word kMaxIdentity = 0xFF80, kLowest = 0xFF7F;
  static FORCE_INLINE Float decode(Word bits) { return bit_cast<Float>(unsigned(bits) << 16); }
  template <class Number>
  static FORCE_INLINE Word encode(Number value) {
    const unsigned bits = bit_cast<unsigned>(Float(value));
    return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
  }
};

template <class Real, Bits<sizeof(Real)> kMinusInfinity>
struct Ieee {
  using Word = Bits<sizeof(Real)>;
  static constexpr Word kMaxIdentity = kMinusInfinity, kLowest = kMinusInfinity - 1;
  static FORCE_INLINE Real decode(Word bits) { return bit_cast<Real>(bits); }
  template <class Number>
  static FORCE_INLINE Word encode(Number value) {
    return bit_cast<Word>(Real(value));
  }
};
using float32 = Ieee<Float, 0xFF800000u>;
using float64 = Ieee<double, 0xFFF0000000000000u>;

// Rounds to nearest even, and saturates.
template <class Type, int kMin, int kMax>
struct Integer {
  using Word = Bits<sizeof(Type)>;
  static constexpr Word kMaxIdentity = Word(kMin), kLowest = kMaxIdentity;
  static FORCE_INLINE int decode(Word bits) { return Type(bits); }
  static FORCE_INLINE Word encode(double value) {
    return min(max(__double2int_rn(value), kMin), kMax);
  }
  static FORCE_INLINE Word encode(Float value) {
    return min(max(__float2int_rn(float(value)), kMin), kMax);
  }
};
using int8 = Integer<signed char, -128, 127>;
using uint8 = Integer<unsigned char, 0, 255>;
using int32 = Integer<int, -2147483647 - 1, 2147483647>;

// kLanes consecutive elements. Narrow ones share a register until they are used.
template <class Word, int kLanes>
struct Vector {
  static constexpr int kBytes = sizeof(Word) * kLanes;
  using Register = Bits<(sizeof(Word) > 4 ? 8 : 4)>;
  static constexpr int kPerRegister = sizeof(Register) / sizeof(Word);
  static constexpr int kRegisters = (kLanes + kPerRegister - 1) / kPerRegister;

  struct alignas(kBytes < 16 ? kBytes : 16) Stored {
    Conditional<(kBytes < 4), Bits<kBytes>, Register> parts[kRegisters];
  };

  Register registers[kRegisters];

  // A one-lane vector gives its whole register: given narrow values, the compiler would spend
  // instructions on packing them in pairs.
  FORCE_INLINE Conditional<kLanes == 1, Register, Word> operator[](int lane) const {
    return registers[lane / kPerRegister] >> 8 * sizeof(Word) * (lane % kPerRegister);
  }

  template <class Function>
  static FORCE_INLINE Vector of(Function lane_value) {
    Vector vector{};
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const Register value = Word(lane_value(lane));
      vector.registers[lane / kPerRegister] |= value << 8 * sizeof(Word) * (lane % kPerRegister);
    }
    return vector;
  }

  static FORCE_INLINE Vector load(const Word* from, bool present = true, Word otherwise = 0) {
    Vector vector = of([&](int) { return otherwise; });
    if (present) {
      const Stored stored = *reinterpret_cast<const Stored*>(from);
#pragma unroll
      for (int n = 0; n < kRegisters; ++n) vector.registers[n] = stored.parts[n];
    }
    return vector;
  }

  FORCE_INLINE void store(Word* to) const {
    Stored stored;
#pragma unroll
    for (int n = 0; n < kRegisters; ++n) stored.parts[n] = registers[n];
    *reinterpret_cast<Stored*>(to) = stored;
  }
};

template <class Number>
FORCE_INLINE Number max_or_nan(Number a, Number b) {
  return a == a && !(b <= a) ? b : a;
}

FORCE_INLINE double reciprocal(double a) { return 1 / a; }

// a / b by a reciprocal, since div.rn calls a subroutine. The correction makes 49 / 49 exactly 1.
template <class Dtype>
FORCE_INLINE Float quotient(Float a, float b) {
  const Float inverse = reciprocal(b), estimate = a * inverse;
  if (sizeof(typename Dtype::Word) == 2) return estimate;
  const Float remainder = fma(estimate, Float(-b), a);
  return remainder == remainder ? fma(remainder, inverse, estimate) : estimate;
}

template <class Dtype>
FORCE_INLINE double quotient(double a, double b) {
  return a / b;
}

template <int kExponent, class Number>
FORCE_INLINE Number power(Number x) {
  if constexpr (kExponent == 1)
    return x;
  else if constexpr (kExponent % 2)
    return power<kExponent / 2>(x * x) * x;
  else
    return power<kExponent / 2>(x * x);
}

// The real root. 1 / kDegree is inexact, which a Newton step makes up for.
template <int kDegree>
FORCE_INLINE double root(double x) {
  const double size = fabs(x), y = pow(size, 1.0 / kDegree);
  const double step = y * (size / y / power<kDegree - 1>(y) - 1) / kDegree;
  return copysign(fabs(step) < y ? y + step : y, x);
}
