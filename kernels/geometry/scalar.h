// Scalar arithmetic that rounds alike on the CPU and the GPU, and that vectorises.
// It rounds alike in the files that setup.py builds with exact rounding, where a multiply-add is
// fused only if it is written as fma.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define IVYOLO_INLINE __host__ __device__ __forceinline__
#else
#define IVYOLO_INLINE inline __attribute__((always_inline))
#endif

namespace ivyolo {

template <class To, class From>
IVYOLO_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

IVYOLO_INLINE int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A NaN in `value` gives `bound`, in both of these.
template <class T>
IVYOLO_INLINE T at_least(T value, T bound) {
  return value > bound ? value : bound;
}

template <class T>
IVYOLO_INLINE T at_most(T value, T bound) {
  return value < bound ? value : bound;
}

template <class T>
IVYOLO_INLINE T clamp(T value, T low, T high) {
  return at_most(at_least(value, low), high);
}

template <class T>
IVYOLO_INLINE T clamp_between(T value, T one_end, T other_end) {
  return clamp(value, at_most(one_end, other_end), at_least(one_end, other_end));
}

// The unevaluated sum high + low, which holds twice the digits of T.
template <class T>
struct Wide {
  T high, low;
};

template <class T>
IVYOLO_INLINE Wide<T> operator-(Wide<T> a) {
  return {-a.high, -a.low};
}

template <class T>
IVYOLO_INLINE Wide<T> exact_difference(T a, T b) {
  const T high = a - b, b_part = a - high;
  return {high, (a - (high + b_part)) + (b_part - b)};
}

// a * b + c * d, right to a few ulps of the result even where the two products cancel.
template <class T>
IVYOLO_INLINE T dot(Wide<T> a, Wide<T> b, Wide<T> c, Wide<T> d) {
  const T ab = a.high * b.high, cd = c.high * d.high;
  const T ab_rest = std::fma(a.high, b.high, -ab) + (a.high * b.low + a.low * b.high);
  const T cd_rest = std::fma(c.high, d.high, -cd) + (c.high * d.low + c.low * d.high);
  return (ab + cd) + (ab_rest + cd_rest);
}

template <class T>
IVYOLO_INLINE Wide<T> split(double value) {
  if constexpr (std::is_same_v<T, double>) {
    return {value, 0.0};
  } else {
    // Rounds to 24 bits without leaving double: g++ 12 drops a round trip through float.
    const double spread = value * (0x1p29 + 1), high = spread - (spread - value);
    return {T(high), T(value - high)};
  }
}

// 1 - s / (K (K + 1)) * (1 - s / ((K + 2) (K + 3)) * ...), with s the squared angle.
template <int K>
IVYOLO_INLINE double taylor_tail(double square) {
  if constexpr (K > 16) {
    return 1.0;
  } else {
    return std::fma(square * (-1.0 / (K * (K + 1))), taylor_tail<K + 2>(square), 1.0);
  }
}

constexpr double kLargestAngle = 1e12;

struct Direction {
  double cos, sin;
};

// Good to 3e-16 up to kLargestAngle. The maths libraries will not do: they differ between the CPU
// and the GPU, do not vectorise on the one and take a stack frame on the other.
IVYOLO_INLINE Direction direction(double angle) {
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double shifted = std::fma(angle, 0.6366197723675814, kRounder);
  const double quarters = shifted - kRounder;
  const double rest =
      std::fma(quarters, -6.123233995736766e-17, std::fma(quarters, -1.5707963267948966, angle));
  const double cos = taylor_tail<1>(rest * rest), sin = rest * taylor_tail<2>(rest * rest);

  const uint64_t quadrant = bit_cast<uint64_t>(shifted);
  const double x = quadrant & 1 ? -sin : cos, y = quadrant & 1 ? cos : sin;
  return {quadrant & 2 ? -x : x, quadrant & 2 ? -y : y};
}

}  // namespace ivyolo
