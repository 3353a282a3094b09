// A rotated box, with the values that every IoU of it needs worked out once.
#pragma once

#include "geometry/scalar.h"

#ifndef IVYOLO_EXACT_ROUNDING
#error "Box geometry needs exact rounding: add this file to GEOMETRY_SOURCES in setup.py"
#endif

namespace ivyolo {

constexpr int kBoxFields = 5;  // cx, cy, w, h, angle

// An empty box (a side that is not positive, or a field that is not finite) has a negative reach.
template <class T>
struct Box {
  T x, y, half_w, half_h;
  Wide<T> cos, sin;
  T reach_x, reach_y;  // half sides of an upright box that surely covers this one
  T scale;             // a power of two that brings the area near 1, so that no product overflows
};

IVYOLO_INLINE float area_scale(float w, float h) {
  const int32_t exponent = ((bit_cast<int32_t>(w) >> 23) + (bit_cast<int32_t>(h) >> 23)) >> 1;
  return bit_cast<float>(uint32_t(at_least(254 - exponent, 1)) << 23);
}

IVYOLO_INLINE double area_scale(double w, double h) {
  const uint64_t exponent = ((bit_cast<uint64_t>(w) >> 52) + (bit_cast<uint64_t>(h) >> 52)) >> 1;
  return bit_cast<double>((2046 - exponent) << 52);
}

template <class T>
IVYOLO_INLINE Box<T> make_box(T x, T y, T w, T h, T angle) {
  const bool finite = (x - x) + (y - y) + (w - w) + (h - h) == 0;
  const bool valid = finite & (w > 0) & (h > 0) & (std::fabs(angle) <= T(kLargestAngle));
  const Direction heading = direction(angle);
  const Wide<T> cos = split<T>(heading.cos), sin = split<T>(heading.sin);
  const T half_w = w * T(0.5), half_h = h * T(0.5);
  const T c = std::fabs(cos.high) * T(1 + 0x1p-20), s = std::fabs(sin.high) * T(1 + 0x1p-20);
  const T reach_x = valid ? half_w * c + half_h * s : -T(INFINITY);
  const T reach_y = valid ? half_w * s + half_h * c : -T(INFINITY);
  return {x, y, half_w, half_h, cos, sin, reach_x, reach_y, area_scale(half_w, half_h)};
}

template <class T, class Stored>
IVYOLO_INLINE Box<T> read_box(const Stored* fields) {
  return make_box<T>(fields[0], fields[1], fields[2], fields[3], fields[4]);
}

template <class T>
IVYOLO_INLINE bool is_empty(const Box<T>& box) {
  return box.reach_x < 0;
}

// False only where the IoU is 0.
template <class T>
IVYOLO_INLINE bool may_overlap(const Box<T>& a, const Box<T>& b) {
  return (std::fabs(a.x - b.x) <= a.reach_x + b.reach_x) &
         (std::fabs(a.y - b.y) <= a.reach_y + b.reach_y);
}

// False only where the IoU, rounding included, is at most `threshold`: the intersection fits in
// each box and in the overlap of their upright covers.
template <class T>
IVYOLO_INLINE bool may_exceed(const Box<T>& a, const Box<T>& b, T threshold) {
  const T scale = a.scale, half = T(0.5) * scale;
  const T overlap_x = (a.reach_x + b.reach_x - std::fabs(a.x - b.x)) * half;
  const T overlap_y = (a.reach_y + b.reach_y - std::fabs(a.y - b.y)) * half;
  const T area_a = (a.half_w * scale) * (a.half_h * scale);
  const T area_b = (b.half_w * scale) * (b.half_h * scale);
  const T shared = at_most(overlap_x * overlap_y, at_most(area_a, area_b));
  return may_overlap(a, b) & !(shared < (threshold - T(1e-4)) * (area_a + area_b - shared));
}

}  // namespace ivyolo
