#include "bind.h"
#include "cuda/kernels.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace ivyolo;
  bind(module, "probe", cuda::probe);
  bind(module, "box_iou", cuda::box_iou);
  bind(module, "paired_box_iou", cuda::paired_box_iou);
  bind(module, "paired_box_iou_backward", cuda::paired_box_iou_backward);
  bind(module, "nms", cuda::nms);
  bind(module, "pick_anchors", cuda::pick_anchors);
  module.def("nms_workspace_bytes", [](int dtype, int64_t batch, int64_t count) {
    return cuda::nms_workspace_bytes(Dtype(dtype), batch, count);
  });
}
