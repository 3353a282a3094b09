// The arguments of pick_anchors, on the CPU and the GPU. It is the first half of task-aligned
// assignment (Feng et al., TOOD, 2021): among the anchors inside it, each target picks the top_k by
//
//   alignment = score^0.5 * IoU^6.
#pragma once

#include <cstdint>

namespace ivyolo {

// Level i has a stride of first_stride << i. Anchors are numbered level by level and row by row.
struct AnchorGrid {
  int32_t height, width, first_stride, levels;
};

struct PickArguments {
  const float* scores;    // [batch, anchor_count, classes]
  const float* boxes;     // [batch, anchor_count, 5]
  const float* targets;   // [batch, target_count, 5]
  const int64_t* labels;  // [batch, target_count]; a negative one marks an ignore region

  // Each [batch, target_count, top_k], best first, and padded with -1, 0 and 0.
  int64_t* anchors;
  float* ious;
  float* alignments;
  int32_t* ignored;  // [batch, anchor_count]: starts as zeros, and is set in the ignore regions

  int64_t batch, anchor_count, classes, target_count;
  int top_k;
  AnchorGrid grid;
  float min_side;  // a target is grown to this size when the anchors inside it are sought
};

}  // namespace ivyolo
