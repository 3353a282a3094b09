#include "bind.h"
#include "cpu/kernels.h"

namespace ivyolo {
void bind_plan(pybind11::module_& module);  // in plan.cpp
}

PYBIND11_MODULE(_cpu, module) {
  using namespace ivyolo;
  bind(module, "limit_isa", cpu::limit_isa);
  bind(module, "weighted_fusion", cpu::weighted_fusion);
  bind(module, "weighted_fusion_backward", cpu::weighted_fusion_backward);
  bind(module, "cross_fusion", cpu::cross_fusion);
  bind(module, "cross_fusion_backward", cpu::cross_fusion_backward);
  bind(module, "pyramid_max_pool", cpu::pyramid_max_pool);
  bind(module, "pyramid_max_pool_backward", cpu::pyramid_max_pool_backward);
  bind(module, "shuffle_attention", cpu::shuffle_attention);
  bind(module, "shuffle_attention_backward", cpu::shuffle_attention_backward);
  bind(module, "batch_norm_silu", cpu::batch_norm_silu);
  bind(module, "batch_norm_silu_backward", cpu::batch_norm_silu_backward);
  bind(module, "box_iou", cpu::box_iou);
  bind(module, "paired_box_iou", cpu::paired_box_iou);
  bind(module, "paired_box_iou_backward", cpu::paired_box_iou_backward);
  bind(module, "nms", cpu::nms);
  bind(module, "pick_anchors", cpu::pick_anchors);
  bind_plan(module);
}
