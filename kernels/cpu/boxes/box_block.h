// Boxes stored field by field in blocks of kLanes, the form in which the geometry vectorises.
#pragma once

#include "cpu/loops.h"
#include "geometry/iou.h"

namespace ivyolo::cpu {

template <class T>
struct alignas(64) BoxBlock {
  T x[kLanes], y[kLanes], reach_x[kLanes], reach_y[kLanes], half_w[kLanes], half_h[kLanes];
  T cos[kLanes], cos_low[kLanes], sin[kLanes], sin_low[kLanes], scale[kLanes];

  IVYOLO_INLINE Box<T> operator[](int i) const {
    return {
        x[i],       y[i],       half_w[i], half_h[i], {cos[i], cos_low[i]}, {sin[i], sin_low[i]},
        reach_x[i], reach_y[i], scale[i]};
  }

  IVYOLO_INLINE void set(int i, const Box<T>& box) {
    x[i] = box.x, y[i] = box.y, half_w[i] = box.half_w, half_h[i] = box.half_h;
    cos[i] = box.cos.high, cos_low[i] = box.cos.low;
    sin[i] = box.sin.high, sin_low[i] = box.sin.low;
    reach_x[i] = box.reach_x, reach_y[i] = box.reach_y, scale[i] = box.scale;
  }

  // Reads the box at source(lane) into each of the first `count` lanes; the rest become empty.
  template <class Source>
  void read(int64_t count, const Source& source) {
    alignas(64) T fields[kBoxFields][kLanes] = {};
    for (int lane = 0; lane < at_most<int64_t>(count, kLanes); ++lane) {
      const auto* box = source(lane);
      for (int field = 0; field < kBoxFields; ++field) fields[field][lane] = box[field];
    }
    prepare(fields);
  }

  template <class Stored>
  void read_run(const Stored* boxes, int64_t count) {
    read(count, [boxes](int lane) { return boxes + lane * kBoxFields; });
  }

 private:
  void prepare(const T (&f)[kBoxFields][kLanes]) {
    vectorised([&] {
      IVYOLO_FOR_LANES(i, kLanes) set(i, make_box(f[0][i], f[1][i], f[2][i], f[3][i], f[4][i]));
    });
  }
};

// The IoU of `box` with each lane of `others`. Out of line, to be compiled once per type.
template <class T>
void iou_with_block(const Box<T>& box, const BoxBlock<T>& others, T* out);

// The IoU of each lane of `a` with the same lane of `b`.
template <class T>
void iou_by_lane(const BoxBlock<T>& a, const BoxBlock<T>& b, T* out);

}  // namespace ivyolo::cpu
