// Ruling out overlaps of slender boxes. A long thin diagonal box has an upright cover that meets
// nearly every other one, so it is tested across its own short side instead.
//
// Let A have the half-width h there, and let B's centre lie d from A's centre line. Then
//
//   IoU > 0 needs d < h + (B's half-extent across A), and
//   IoU > t needs d <= h * max(1, 1 / t - 1).
//
// The second holds because a share t of B must lie in A's slab, and B's area, seen across A, is
// symmetric about B's centre and falls off from there.
#pragma once

#include "cpu/boxes/box_block.h"

namespace ivyolo::cpu {

template <class T>
IVYOLO_INLINE bool is_slender(const Box<T>& box) {
  return box.reach_x * box.reach_y > 4 * box.half_w * box.half_h && !is_empty(box);
}

// A box without its position: the direction of its long side, and its half sides.
template <class T>
struct Shape {
  T cos = 1, sin = 0, along = 0, across = 0;

  Shape() = default;
  Shape(T cos, T sin, T along, T across) : cos(cos), sin(sin), along(along), across(across) {}
  explicit Shape(const Box<T>& box)
      : Shape(box.half_w >= box.half_h
                  ? Shape(box.cos.high, box.sin.high, box.half_w, box.half_h)
                  : Shape(-box.sin.high, box.cos.high, box.half_h, box.half_w)) {}

  // The half-extent in the direction (x, y), rounded up.
  IVYOLO_INLINE T extent(T x, T y) const {
    constexpr T kRounding = 0x1p-20;
    return along * (std::fabs(x * cos + y * sin) + kRounding) +
           across * std::fabs(y * cos - x * sin);
  }
};

// For each of kLanes groups of boxes, the range of their centres and one shape that covers each of
// their shapes. A group with no box, or with only empty ones, has an empty range.
template <class T>
struct alignas(64) Spreads {
  T left[kLanes], right[kLanes], top[kLanes], bottom[kLanes];
  T cos[kLanes] = {}, sin[kLanes] = {}, along[kLanes] = {}, across[kLanes] = {};

  Spreads() {
    for (int i = 0; i < kLanes; ++i) left[i] = top[i] = INFINITY, right[i] = bottom[i] = -INFINITY;
  }

  IVYOLO_INLINE Shape<T> shape(int i) const { return {cos[i], sin[i], along[i], across[i]}; }

  // Group i is `box` alone.
  void set(int i, const Box<T>& box) {
    if (is_empty(box)) return;
    left[i] = right[i] = box.x;
    top[i] = bottom[i] = box.y;
    set_shape(i, Shape<T>(box));
  }

  // Group i is the union of the `lanes` of `groups`. Its shape lies as the first one's does.
  void set(int i, const Spreads& groups, uint32_t lanes) {
    Shape<T> cover;
    while (lanes) {
      const int lane = pop_lane(lanes);
      if (groups.left[lane] > groups.right[lane]) continue;
      const Shape<T> member = groups.shape(lane);
      if (left[i] > right[i]) cover = member;
      cover.along = at_least(member.extent(cover.cos, cover.sin), cover.along);
      cover.across = at_least(member.extent(-cover.sin, cover.cos), cover.across);
      left[i] = at_most(groups.left[lane], left[i]);
      right[i] = at_least(groups.right[lane], right[i]);
      top[i] = at_most(groups.top[lane], top[i]);
      bottom[i] = at_least(groups.bottom[lane], bottom[i]);
    }
    set_shape(i, cover);
  }

 private:
  void set_shape(int i, const Shape<T>& shape) {
    cos[i] = shape.cos, sin[i] = shape.sin, along[i] = shape.along, across[i] = shape.across;
  }
};

// The strip that a box lies in, as a test of whether others can overlap it by more than
// `threshold`.
template <class T>
class Slab {
 public:
  Slab() = default;
  Slab(const Box<T>& box, T threshold) : x_(box.x), y_(box.y) {
    const Shape<T> shape(box);
    normal_x_ = -shape.sin, normal_y_ = shape.cos, half_width_ = shape.across;
    const T sure = at_least(threshold - T(1e-4), T(0));  // the IoU itself is rounded
    farthest_centre_ = half_width_ * at_least(1 / sure - 1, T(1));
  }

  // A bit for each group that may hold such a box. Each test errs that way, as does a NaN.
  IVYOLO_INLINE uint32_t may_reach(const Spreads<T>& groups) const {
    return lane_mask([&](int i) {
      const T x0 = (groups.left[i] - x_) * normal_x_, x1 = (groups.right[i] - x_) * normal_x_;
      const T y0 = (groups.top[i] - y_) * normal_y_, y1 = (groups.bottom[i] - y_) * normal_y_;
      const T low = at_most(x0, x1) + at_most(y0, y1), high = at_least(x0, x1) + at_least(y0, y1);
      const T rounding =
          T(0x1p-20) * ((std::fabs(x0) + std::fabs(x1)) + (std::fabs(y0) + std::fabs(y1)));
      const T touching = half_width_ + groups.shape(i).extent(normal_x_, normal_y_);
      const T limit = at_most(touching, farthest_centre_) * T(1.001) + rounding;
      return !(low > limit) & !(high < -limit);
    });
  }

 private:
  T x_ = 0, y_ = 0, normal_x_ = 0, normal_y_ = 0, half_width_ = 0, farthest_centre_ = 0;
};

}  // namespace ivyolo::cpu
