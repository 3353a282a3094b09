// Each labelled box's best anchors. A warp takes a box, and its lanes hold the picks, best first.
#pragma once

#include "cuda/launch.cuh"
#include "geometry/anchors.h"

namespace ivyolo::cuda {

constexpr int kPickThreads = 2 * kWarp;

struct Pick {
  int32_t anchor;
  float iou, alignment;
};

__device__ __forceinline__ Pick pick_of_lane(const Pick& own, int lane) {
  return {__shfl_sync(~0u, own.anchor, lane), __shfl_sync(~0u, own.iou, lane),
          __shfl_sync(~0u, own.alignment, lane)};
}

__global__ void __launch_bounds__(kPickThreads)
    pick_anchors_kernel(const float* __restrict__ scores, const float* __restrict__ boxes,
                        const float* __restrict__ targets, const int64_t* __restrict__ labels,
                        int64_t* anchors, float* ious, float* alignments, int32_t* ignored,
                        int64_t batch, int64_t anchor_count, int64_t classes, int64_t target_count,
                        int top_k, AnchorGrid grid, float min_side) {
  const int64_t i = thread_index() / kWarp;
  if (i >= batch * target_count) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t first = i / target_count * anchor_count, label = labels[i];
  const Box<float> target = read_box<float>(targets + i * kBoxFields);
  const Box<float> region = candidate_region(targets + i * kBoxFields, label < 0 ? 0 : min_side);

  Pick held{-1, 0, 0};
  for (int level = 0; level < grid.levels && !is_empty(target) && label < classes; ++level) {
    const Window window = window_of(grid, level, region);
    for (int start = 0; start < window.cells; start += kWarp) {
      const int cell = start + lane;
      const Anchor anchor = anchor_at(window, cell / window.columns, cell % window.columns, region);
      Pick found{anchor.index, 0, 0};
      if (cell < window.cells && anchor.inside) {
        const int64_t at = first + anchor.index;
        if (label < 0) {
          atomicOr(ignored + at, 1);
        } else {
          found.iou = iou(target, read_box<float>(boxes + at * kBoxFields));
          found.alignment = alignment(scores[at * classes + label], found.iou);
        }
      }
      // In rising order of anchor, so that a tie favours the lower.
      const float to_beat = __shfl_sync(~0u, held.alignment, top_k - 1);
      for (uint32_t better = __ballot_sync(~0u, found.alignment > to_beat); better;) {
        const Pick offered = pick_of_lane(found, pop_bit(better));
        const Pick ahead = pick_of_lane(held, at_least(lane - 1, 0));
        if (offered.alignment > held.alignment) {
          held = lane > 0 && offered.alignment > ahead.alignment ? ahead : offered;
        }
      }
    }
  }
  if (lane < top_k) {
    const int64_t slot = i * top_k + lane;
    anchors[slot] = held.anchor, ious[slot] = held.iou, alignments[slot] = held.alignment;
  }
}

}  // namespace ivyolo::cuda
