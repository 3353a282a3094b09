// The keywords of BoxKernels.pick_anchors, as both extensions read them.
#pragma once

#include "assignment.h"
#include "tensor.h"

namespace ivyolo {

inline PickArguments pick_arguments(const py::kwargs& keywords) {
  const Tensor scores(keywords["scores"]), anchors(keywords["anchors"]);
  PickArguments arguments;
  arguments.scores = scores.data<float>();
  arguments.boxes = Tensor(keywords["boxes"]).data<float>();
  arguments.targets = Tensor(keywords["targets"]).data<float>();
  arguments.labels = Tensor(keywords["labels"]).data<int64_t>();
  arguments.anchors = anchors.data<int64_t>();
  arguments.ious = Tensor(keywords["ious"]).data<float>();
  arguments.alignments = Tensor(keywords["alignments"]).data<float>();
  arguments.ignored = Tensor(keywords["ignored"]).data<int32_t>();
  arguments.batch = scores.size(0);
  arguments.anchor_count = scores.size(1);
  arguments.classes = scores.size(2);
  arguments.target_count = anchors.size(1);
  arguments.top_k = int(anchors.size(2));
  arguments.grid.height = keywords["height"].cast<int>();
  arguments.grid.width = keywords["width"].cast<int>();
  arguments.grid.first_stride = keywords["first_stride"].cast<int>();
  arguments.grid.levels = keywords["levels"].cast<int>();
  arguments.min_side = keywords["min_side"].cast<float>();
  return arguments;
}

}  // namespace ivyolo
