// Which anchors lie in a target, and the alignment of each; see assignment.h.
#pragma once

#include "assignment.h"
#include "geometry/iou.h"

namespace ivyolo {

// The cells of one level whose anchors may lie in a region.
struct Window {
  int32_t first_anchor, row_length, stride, left, top, columns, cells;
};

struct Anchor {
  int32_t index;
  bool inside;
};

// The target, grown to `min_side` so that even a tiny one holds anchors.
IVYOLO_INLINE Box<float> candidate_region(const float* box, float min_side) {
  return make_box(box[0], box[1], at_least(box[2], min_side), at_least(box[3], min_side), box[4]);
}

IVYOLO_INLINE Window window_of(const AnchorGrid& grid, int level, const Box<float>& region) {
  int32_t first_anchor = 0, stride = grid.first_stride;
  for (int i = 0; i < level; ++i, stride *= 2) {
    first_anchor += (grid.height / stride) * (grid.width / stride);
  }
  const int32_t row_length = grid.width / stride, rows = grid.height / stride;
  const int32_t left = int32_t(clamp((region.x - region.reach_x) / stride, 0.f, float(row_length)));
  const int32_t top = int32_t(clamp((region.y - region.reach_y) / stride, 0.f, float(rows)));
  const int32_t right =
      int32_t(clamp((region.x + region.reach_x) / stride + 1, 0.f, float(row_length)));
  const int32_t bottom = int32_t(clamp((region.y + region.reach_y) / stride + 1, 0.f, float(rows)));
  const int32_t columns = at_most(right, row_length) - left, height = at_most(bottom, rows) - top;
  return {first_anchor,
          row_length,
          stride,
          left,
          top,
          columns,
          at_least(columns, 0) * at_least(height, 0)};
}

IVYOLO_INLINE Anchor anchor_at(const Window& window, int32_t row, int32_t column,
                               const Box<float>& region) {
  row += window.top, column += window.left;
  const float dx = (column + 0.5f) * window.stride - region.x;
  const float dy = (row + 0.5f) * window.stride - region.y;
  const float cos = region.cos.high, sin = region.sin.high;
  return {window.first_anchor + row * window.row_length + column,
          bool((std::fabs(dx * cos + dy * sin) < region.half_w) &
               (std::fabs(dy * cos - dx * sin) < region.half_h))};
}

// score^0.5 * IoU^6, and 0 for a score that is negative or NaN.
IVYOLO_INLINE float alignment(float score, float iou) {
  const float cube = iou * iou * iou;
  return at_least(std::sqrt(score) * (cube * cube), 0.f);
}

}  // namespace ivyolo
