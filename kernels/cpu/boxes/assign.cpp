// Each labelled box's best anchors, found by visiting only the cells that it covers.
#include <algorithm>

#include "cpu/boxes/box_block.h"
#include "geometry/anchors.h"

namespace ivyolo::cpu {
namespace {

// One box's picks, best first. Anchors arrive in rising order, so a tie favours the lower.
struct Picks {
  int64_t* anchors;
  float *ious, *alignments;
  int size;

  void offer(int64_t anchor, float iou, float value) const {
    if (!(value > alignments[size - 1])) return;
    int place = size - 1;
    for (; place > 0 && value > alignments[place - 1]; --place) {
      anchors[place] = anchors[place - 1], ious[place] = ious[place - 1];
      alignments[place] = alignments[place - 1];
    }
    anchors[place] = anchor, ious[place] = iou, alignments[place] = value;
  }
};

template <class Visit>
void for_anchors_in(const AnchorGrid& grid, const Box<float>& region, const Visit& visit) {
  for (int level = 0; level < grid.levels; ++level) {
    const Window window = window_of(grid, level, region);
    for (int row = 0; window.cells && row * window.columns < window.cells; ++row) {
      for (int column = 0; column < window.columns; ++column) {
        const Anchor anchor = anchor_at(window, row, column, region);
        if (anchor.inside) visit(anchor.index);
      }
    }
  }
}

void pick(const AnchorGrid& grid, const Box<float>& target, const Box<float>& region,
          const float* boxes, const float* scores, int64_t classes, const Picks& picks) {
  int64_t waiting[kLanes];
  int count = 0;
  const auto flush = [&] {
    BoxBlock<float> block;
    block.read(count, [&](int lane) { return boxes + waiting[lane] * kBoxFields; });
    float ious[kLanes];
    iou_with_block(target, block, ious);
    for (int i = 0; i < count; ++i) {
      picks.offer(waiting[i], ious[i], alignment(scores[waiting[i] * classes], ious[i]));
    }
    count = 0;
  };
  for_anchors_in(grid, region, [&](int64_t anchor) {
    waiting[count] = anchor;
    if (++count == kLanes) flush();
  });
  if (count) flush();
}

}  // namespace

void pick_anchors(int threads, Dtype, const float* scores, const float* boxes, const float* targets,
                  const int64_t* labels, int64_t* anchors, float* ious, float* alignments,
                  int32_t* ignored, int64_t batch, int64_t anchor_count, int64_t classes,
                  int64_t target_count, int top_k, int height, int width, int first_stride,
                  int levels, float min_side) {
  const AnchorGrid grid{height, width, first_stride, levels};
  parallel_for(threads, batch, 2048 * batch * target_count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * target_count; i < end * target_count; ++i) {
      const Picks picks{anchors + i * top_k, ious + i * top_k, alignments + i * top_k, top_k};
      std::fill_n(picks.anchors, top_k, -1);
      std::fill_n(picks.ious, top_k, 0.f), std::fill_n(picks.alignments, top_k, 0.f);
      const int64_t first = i / target_count * anchor_count;
      const float* fields = targets + i * kBoxFields;
      const Box<float> target = read_box<float>(fields);
      if (is_empty(target)) continue;
      if (labels[i] < 0) {
        for_anchors_in(grid, target, [&](int64_t anchor) { ignored[first + anchor] = 1; });
      } else if (labels[i] < classes) {
        pick(grid, target, candidate_region(fields, min_side), boxes + first * kBoxFields,
             scores + first * classes + labels[i], classes, picks);
      }
    }
  });
}

}  // namespace ivyolo::cpu
