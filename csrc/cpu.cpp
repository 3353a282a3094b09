// The module ivyolo._cpu. ivyolo/ops/_kernels.py states these calls with their types.
#include <cmath>

#include "cpu/kernels.h"
#include "pick_arguments.h"
#include "tensor.h"

namespace ivyolo {

// Each is in the file of its name.
void bind_bi_fusion(py::module_& module);
void bind_conv_block(py::module_& module);
void bind_norm(py::module_& module);
void bind_plan(py::module_& module);
void bind_training(py::module_& module);

namespace {

using namespace pybind11::literals;

void bind_layers(py::module_& module) {
  module.def(
      "weighted_fusion",
      [](Tensors inputs, Tensor weights, Tensor out, double eps) {
        run_on_cpu(cpu::weighted_fusion, out.dtype(), addresses(inputs), weights.data(), out.data(),
                   out.numel(), eps);
      },
      "inputs"_a, "weights"_a, "out"_a, "eps"_a);
  module.def(
      "weighted_fusion_backward",
      [](Tensor grad, Tensors inputs, Tensor weights, Tensors grad_inputs, Tensor grad_weights,
         double eps) {
        run_on_cpu(cpu::weighted_fusion_backward, grad.dtype(), grad.data(), addresses(inputs),
                   weights.data(), addresses(grad_inputs), grad_weights.data(), grad.numel(), eps);
      },
      "grad"_a, "inputs"_a, "weights"_a, "grad_inputs"_a, "grad_weights"_a, "eps"_a);
  module.def(
      "cross_fusion",
      [](Tensors inputs, Tensor weights, Tensors outs, double eps) {
        run_on_cpu(cpu::cross_fusion, outs[0].dtype(), addresses(inputs), weights.data(),
                   addresses(outs), outs[0].numel(), eps);
      },
      "inputs"_a, "weights"_a, "outs"_a, "eps"_a);
  module.def(
      "cross_fusion_backward",
      [](Tensors grads, Tensors inputs, Tensor weights, Tensors grad_inputs, Tensor grad_weights,
         double eps) {
        run_on_cpu(cpu::cross_fusion_backward, grads[0].dtype(), addresses(grads),
                   addresses(inputs), weights.data(), addresses(grad_inputs), grad_weights.data(),
                   grads[0].numel(), eps);
      },
      "grads"_a, "inputs"_a, "weights"_a, "grad_inputs"_a, "grad_weights"_a, "eps"_a);
  module.def(
      "pyramid_max_pool",
      [](Tensor x, Tensor out, bool channels_last, int radius) {
        run_on_cpu(cpu::pyramid_max_pool, x.dtype(), x.data(), out.data(), x.size(0), x.size(1),
                   x.size(2), x.size(3), channels_last, radius);
      },
      "x"_a, "out"_a, "channels_last"_a, "radius"_a);
  module.def(
      "pyramid_max_pool_backward",
      [](Tensor grad, Tensor out, Tensor grad_x, bool channels_last, int radius) {
        run_on_cpu(cpu::pyramid_max_pool_backward, grad.dtype(), grad.data(), out.data(),
                   grad_x.data(), grad_x.size(0), grad_x.size(1), grad_x.size(2), grad_x.size(3),
                   channels_last, radius);
      },
      "grad"_a, "out"_a, "grad_x"_a, "channels_last"_a, "radius"_a);
  module.def(
      "shuffle_attention",
      [](Tensor x, Tensors parameters, Tensor out, bool channels_last, double eps) {
        run_on_cpu(cpu::shuffle_attention, x.dtype(), x.data(), addresses(parameters), out.data(),
                   x.size(0), x.size(1), x.size(2) * x.size(3), channels_last,
                   parameters[0].numel(), eps);
      },
      "x"_a, "parameters"_a, "out"_a, "channels_last"_a, "eps"_a);
  module.def(
      "shuffle_attention_backward",
      [](Tensor grad, Tensor x, Tensors parameters, Tensor grad_x, Tensor plane_grads,
         bool channels_last, double eps) {
        run_on_cpu(cpu::shuffle_attention_backward, x.dtype(), grad.data(), x.data(),
                   addresses(parameters), grad_x.data(), plane_grads.data(), x.size(0), x.size(1),
                   x.size(2) * x.size(3), channels_last, parameters[0].numel(), eps);
      },
      "grad"_a, "x"_a, "parameters"_a, "grad_x"_a, "plane_grads"_a, "channels_last"_a, "eps"_a);
}

void bind_boxes(py::module_& module) {
  module.def(
      "box_iou",
      [](Tensor boxes1, Tensor boxes2, Tensor out) {
        run_on_cpu(cpu::box_iou, out.dtype(), boxes1.data(), boxes2.data(), out.data(),
                   out.numel(2), out.size(-2), out.size(-1));
      },
      "boxes1"_a, "boxes2"_a, "out"_a);
  module.def(
      "paired_box_iou",
      [](Tensor boxes1, Tensor boxes2, Tensor out) {
        run_on_cpu(cpu::paired_box_iou, out.dtype(), boxes1.data(), boxes2.data(), out.data(),
                   out.numel());
      },
      "boxes1"_a, "boxes2"_a, "out"_a);
  module.def(
      "paired_box_iou_backward",
      [](Tensor grad, Tensor boxes1, Tensor boxes2, Tensor grad1, Tensor grad2) {
        run_on_cpu(cpu::paired_box_iou_backward, grad.dtype(), grad.data(), boxes1.data(),
                   boxes2.data(), grad1.data(), grad2.data(), grad.numel());
      },
      "grad"_a, "boxes1"_a, "boxes2"_a, "grad1"_a, "grad2"_a);
  module.def(
      "nms",
      [](Tensor boxes, Tensor scores, OptionalTensor labels, Tensor kept, double iou_threshold) {
        const int64_t batch = 1, count = kept.size(0), limit = count;
        const double no_score_threshold = NAN;
        int64_t kept_count = 0;
        run_on_cpu(cpu::nms, boxes.dtype(), boxes.data(), scores.dtype(), scores.data(),
                   data_or_null<int64_t>(labels), kept.data<int64_t>(), &kept_count, batch, count,
                   limit, iou_threshold, no_score_threshold);
        return kept_count;
      },
      "boxes"_a, "scores"_a, "labels"_a, "kept"_a, "iou_threshold"_a);
  module.def(
      "nms_padded",
      [](Tensor boxes, Tensor scores, OptionalTensor labels, Tensor kept, Tensor counts,
         double iou_threshold, double score_threshold) {
        run_on_cpu(cpu::nms, boxes.dtype(), boxes.data(), scores.dtype(), scores.data(),
                   data_or_null<int64_t>(labels), kept.data<int64_t>(), counts.data<int64_t>(),
                   scores.size(0), scores.size(1), kept.size(1), iou_threshold, score_threshold);
      },
      "boxes"_a, "scores"_a, "labels"_a, "kept"_a, "counts"_a, "iou_threshold"_a,
      "score_threshold"_a);
  module.def("pick_anchors", [](const py::kwargs& keywords) {
    run_on_cpu(cpu::pick_anchors, pick_arguments(keywords));
  });
}

}  // namespace
}  // namespace ivyolo

PYBIND11_MODULE(_cpu, module) {
  using namespace ivyolo;
  module.def("limit_isa", [](int level) { cpu::limit_isa(cpu::Isa(level)); });
  bind_layers(module);
  bind_boxes(module);
  bind_bi_fusion(module);
  bind_norm(module);
  bind_conv_block(module);
  bind_plan(module);
  bind_training(module);
}
