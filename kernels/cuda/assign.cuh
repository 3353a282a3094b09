// Each target's top_k anchors by score^0.5 * IoU^6; see assignment.h.
// A warp takes a target, and its lanes hold the picks, best first.
#pragma once

#include "cuda/launch.cuh"
#include "geometry/anchors.h"

namespace ivyolo::cuda {

constexpr int kPickThreads = 2 * kWarp;

struct Pick {
  int32_t anchor;
  float iou, alignment;
};

__device__ __forceinline__ Pick pick_of_lane(const Pick& pick, int lane) {
  return {__shfl_sync(~0u, pick.anchor, lane), __shfl_sync(~0u, pick.iou, lane),
          __shfl_sync(~0u, pick.alignment, lane)};
}

__global__ void __launch_bounds__(kPickThreads) pick_anchors_kernel(const PickArguments arguments) {
  const int64_t i = thread_index() / kWarp;
  if (i >= arguments.batch * arguments.target_count) return;
  const int lane = threadIdx.x % kWarp, top_k = arguments.top_k;
  const int64_t first = i / arguments.target_count * arguments.anchor_count;
  const int64_t label = arguments.labels[i], classes = arguments.classes;
  const AnchorGrid grid = arguments.grid;
  const float* fields = arguments.targets + i * kBoxFields;
  const Box<float> target = read_box<float>(fields);
  const Box<float> region = candidate_region(fields, label < 0 ? 0 : arguments.min_side);

  Pick held{-1, 0, 0};
  for (int level = 0; level < grid.levels && !is_empty(target) && label < classes; ++level) {
    const Window window = window_of(grid, level, region);
    for (int start = 0; start < window.cells; start += kWarp) {
      const int cell = start + lane;
      const Anchor anchor = anchor_at(window, cell / window.columns, cell % window.columns, region);
      Pick candidate{anchor.index, 0, 0};
      if (cell < window.cells && anchor.inside) {
        const int64_t at = first + anchor.index;
        if (label < 0) {
          atomicOr(arguments.ignored + at, 1);
        } else {
          candidate.iou = iou(target, read_box<float>(arguments.boxes + at * kBoxFields));
          candidate.alignment = alignment(arguments.scores[at * classes + label], candidate.iou);
        }
      }
      // In rising order of anchor, so that a tie favours the lower.
      const float to_beat = __shfl_sync(~0u, held.alignment, top_k - 1);
      for (uint32_t better = __ballot_sync(~0u, candidate.alignment > to_beat); better;) {
        const Pick offered = pick_of_lane(candidate, pop_bit(better));
        const Pick previous = pick_of_lane(held, at_least(lane - 1, 0));
        if (offered.alignment > held.alignment) {
          held = lane > 0 && offered.alignment > previous.alignment ? previous : offered;
        }
      }
    }
  }
  if (lane < top_k) {
    const int64_t slot = i * top_k + lane;
    arguments.anchors[slot] = held.anchor;
    arguments.ious[slot] = held.iou;
    arguments.alignments[slot] = held.alignment;
  }
}

}  // namespace ivyolo::cuda
