// The IoU of two rotated boxes, with no branch, sort or array:
//
//   IoU = intersection / (area of A + area of B - intersection).
//
// In the frame of box A, which is then [-a, a] x [-b, b], clamping a point to A maps the outline
// of B onto the outline of the intersection. So the area is the integral of clamp(x) d clamp(y)
// round B, and each edge's share has a closed form.
#pragma once

#include "geometry/box.h"

namespace ivyolo {

// Box B as seen from box A, with every length multiplied by `scale`.
template <class T>
struct Pair {
  T a_w, a_h, b_w, b_h;  // half sides
  T x, y, cos, sin;      // B's centre and heading
};

template <class T>
IVYOLO_INLINE Pair<T> in_frame_of(const Box<T>& a, const Box<T>& b, T scale) {
  const Wide<T> dx = exact_difference(b.x, a.x), dy = exact_difference(b.y, a.y);
  const T cos = dot(a.cos, b.cos, a.sin, b.sin), sin = dot(a.cos, b.sin, -a.sin, b.cos);
  return {a.half_w * scale,
          a.half_h * scale,
          b.half_w * scale,
          b.half_h * scale,
          dot(dx, a.cos, dy, a.sin) * scale,
          dot(dy, a.cos, -dx, a.sin) * scale,
          sin == 0 ? T(1) : cos,  // a half turn leaves a box as it was
          sin};
}

// Whether the boxes overlap along all four axes by more than rounding could account for. So
// disjoint boxes give exactly 0, at the price of at most 1e-6 of IoU in float32.
template <class T>
IVYOLO_INLINE bool overlaps(const Pair<T>& p) {
  constexpr T kSure = sizeof(T) == 4 ? T(1 - 0x1p-20) : T(1 - 0x1p-49);
  const T c = std::fabs(p.cos), s = std::fabs(p.sin);
  return (std::fabs(p.x) < kSure * (p.a_w + p.b_w * c + p.b_h * s)) &
         (std::fabs(p.y) < kSure * (p.a_h + p.b_w * s + p.b_h * c)) &
         (std::fabs(p.x * p.cos + p.y * p.sin) < kSure * (p.b_w + p.a_w * c + p.a_h * s)) &
         (std::fabs(p.y * p.cos - p.x * p.sin) < kSure * (p.b_h + p.a_w * s + p.a_h * c));
}

template <class T>
struct Corner {
  T x, y, clamped_x, clamped_y;
};

template <class T>
IVYOLO_INLINE Corner<T> corner(const Pair<T>& p, T along_w, T along_h) {
  const T x = p.x + (along_w * p.cos - along_h * p.sin);
  const T y = p.y + (along_w * p.sin + along_h * p.cos);
  return {x, y, clamp(x, -p.a_w, p.a_w), clamp(y, -p.a_h, p.a_h)};
}

// Twice the integral from one corner to the next. An edge along an axis has an infinite slope,
// and the clamps turn what follows from that, NaN included, into the right end point.
template <class T>
IVYOLO_INLINE T edge_share(const Corner<T>& from, const Corner<T>& to, T dx_dy, T dy_dx) {
  const T y0 = from.clamped_y, y1 = to.clamped_y;
  const T x0 = clamp_between(std::fma(y0 - from.y, dx_dy, from.x), from.clamped_x, to.clamped_x);
  const T x1 = clamp_between(std::fma(y1 - from.y, dx_dy, from.x), from.clamped_x, to.clamped_x);
  const T m0 = clamp_between(std::fma(x0 - from.x, dy_dx, from.y), y0, y1);
  const T m1 = clamp_between(std::fma(x1 - from.x, dy_dx, from.y), y0, y1);
  return (x0 + x1) * (y1 - y0) + (x0 - x1) * ((m0 - y0) - (y1 - m1));
}

template <class T>
IVYOLO_INLINE T iou(const Pair<T>& p) {
  const Corner<T> c0 = corner(p, -p.b_w, -p.b_h), c1 = corner(p, p.b_w, -p.b_h);
  const Corner<T> c2 = corner(p, p.b_w, p.b_h), c3 = corner(p, -p.b_w, p.b_h);
  const T tan = p.sin / p.cos, cot = p.cos / p.sin;
  const T twice = (edge_share(c0, c1, cot, tan) + edge_share(c2, c3, cot, tan)) +
                  (edge_share(c1, c2, -tan, -cot) + edge_share(c3, c0, -tan, -cot));
  const T area_a = p.a_w * p.a_h, area_b = p.b_w * p.b_h;  // all areas in quarters
  const T shared = clamp(twice * T(0.125), T(0), at_most(area_a, area_b));
  const T ratio = clamp(shared / (area_a + area_b - shared), T(0), T(1));
  return overlaps(p) ? ratio : T(0);
}

// Field by field, which vectorises where choosing a whole struct does not.
template <class T>
IVYOLO_INLINE Box<T> choose(bool first, const Box<T>& a, const Box<T>& b) {
  return {first ? a.x : b.x,
          first ? a.y : b.y,
          first ? a.half_w : b.half_w,
          first ? a.half_h : b.half_h,
          {first ? a.cos.high : b.cos.high, first ? a.cos.low : b.cos.low},
          {first ? a.sin.high : b.sin.high, first ? a.sin.low : b.sin.low},
          first ? a.reach_x : b.reach_x,
          first ? a.reach_y : b.reach_y,
          first ? a.scale : b.scale};
}

template <class T>
IVYOLO_INLINE T iou(const Box<T>& a, const Box<T>& b) {
  // The longer box gives the frame. In another box's frame, a long thin box would lose its width
  // to the rounding of its far corners.
  const bool a_is_longer = at_least(a.half_w, a.half_h) >= at_least(b.half_w, b.half_h);
  const Box<T> frame = choose(a_is_longer, a, b), other = choose(a_is_longer, b, a);
  const T value = iou(in_frame_of(frame, other, frame.scale));
  return may_overlap(a, b) ? value : T(0);
}

}  // namespace ivyolo
