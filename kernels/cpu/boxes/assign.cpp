// Each target's top_k anchors by score^0.5 * IoU^6; see assignment.h.
// Only the cells that a target covers are visited.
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

void pick_anchors(int threads, const PickArguments& arguments) {
  const int64_t per_image = arguments.target_count, classes = arguments.classes;
  const int top_k = arguments.top_k;
  const int64_t work = 2048 * arguments.batch * per_image;
  parallel_for(threads, arguments.batch, work, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * per_image; i < end * per_image; ++i) {
      const Picks picks{arguments.anchors + i * top_k, arguments.ious + i * top_k,
                        arguments.alignments + i * top_k, top_k};
      std::fill_n(picks.anchors, top_k, -1);
      std::fill_n(picks.ious, top_k, 0.f);
      std::fill_n(picks.alignments, top_k, 0.f);
      const int64_t first = i / per_image * arguments.anchor_count, label = arguments.labels[i];
      const float* fields = arguments.targets + i * kBoxFields;
      const Box<float> target = read_box<float>(fields);
      if (is_empty(target)) continue;
      if (label < 0) {
        for_anchors_in(arguments.grid, target,
                       [&](int64_t anchor) { arguments.ignored[first + anchor] = 1; });
      } else if (label < classes) {
        pick(arguments.grid, target, candidate_region(fields, arguments.min_side),
             arguments.boxes + first * kBoxFields, arguments.scores + first * classes + label,
             classes, picks);
      }
    }
  });
}

}  // namespace ivyolo::cpu
