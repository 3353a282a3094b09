// The module ivyolo._cuda, which ivyolo/ops/_cuda_launchers.py calls.
#include "cuda/kernels.h"
#include "pick_arguments.h"
#include "tensor.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace ivyolo;
  using namespace pybind11::literals;
  using cuda::Stream;

  module.def("probe", cuda::probe, "stream"_a);
  module.def(
      "box_iou",
      [](Stream stream, Tensor boxes1, Tensor boxes2, Tensor out) {
        run_without_gil(cuda::box_iou, stream, out.dtype(), boxes1.data(), boxes2.data(),
                        out.data(), out.numel(2), out.size(-2), out.size(-1));
      },
      "stream"_a, "boxes1"_a, "boxes2"_a, "out"_a);
  module.def(
      "paired_box_iou",
      [](Stream stream, Tensor boxes1, Tensor boxes2, Tensor out) {
        run_without_gil(cuda::paired_box_iou, stream, out.dtype(), boxes1.data(), boxes2.data(),
                        out.data(), out.numel());
      },
      "stream"_a, "boxes1"_a, "boxes2"_a, "out"_a);
  module.def(
      "paired_box_iou_backward",
      [](Stream stream, Tensor grad, Tensor boxes1, Tensor boxes2, Tensor grad1, Tensor grad2) {
        run_without_gil(cuda::paired_box_iou_backward, stream, grad.dtype(), grad.data(),
                        boxes1.data(), boxes2.data(), grad1.data(), grad2.data(), grad.numel());
      },
      "stream"_a, "grad"_a, "boxes1"_a, "boxes2"_a, "grad1"_a, "grad2"_a);
  module.def(
      "nms_workspace_bytes",
      [](Tensor boxes) {
        return cuda::nms_workspace_bytes(boxes.dtype(), boxes.size(0), boxes.size(1));
      },
      "boxes"_a);
  module.def(
      "nms",
      [](Stream stream, Tensor boxes, Tensor order, OptionalTensor candidate_counts,
         OptionalTensor labels, Tensor workspace, Tensor kept, Tensor counts,
         double iou_threshold) {
        run_without_gil(cuda::nms, stream, boxes.dtype(), boxes.data(), order.data<int64_t>(),
                        data_or_null<int64_t>(candidate_counts), data_or_null<int64_t>(labels),
                        workspace.data(), kept.data<int64_t>(), counts.data<int64_t>(),
                        boxes.size(0), boxes.size(1), kept.size(1), iou_threshold);
      },
      "stream"_a, "boxes"_a, "order"_a, "candidate_counts"_a, "labels"_a, "workspace"_a, "kept"_a,
      "counts"_a, "iou_threshold"_a);
  module.def(
      "pick_anchors",
      [](Stream stream, const py::kwargs& keywords) {
        run_without_gil(cuda::pick_anchors, stream, pick_arguments(keywords));
      },
      "stream"_a);
}
