// The bindings of the fused Bi-Fusion layer. ivyolo/ops/_bi_fusion_ops.py gives their keywords.
#include "cpu/layers/bi_fusion/bi_fusion.h"

#include "tensor.h"

namespace ivyolo {
namespace {

template <class T = void>
T* data_of(const py::kwargs& keywords, const char* name) {
  return Tensor(keywords[name]).data<T>();
}

cpu::BiFusionParameters parameters_of(const py::kwargs& keywords) {
  cpu::BiFusionParameters parameters;
  parameters.channels = Tensor(keywords["visible"]).size(1);
  parameters.weights = data_of<float>(keywords, "weights");
  parameters.conv_weights = data_of<float>(keywords, "conv_weights");
  parameters.norm_scale = data_of<float>(keywords, "norm_parameters");
  parameters.norm_bias = parameters.norm_scale + 2 * parameters.channels;
  parameters.eps = keywords["eps"].cast<double>();
  parameters.norm_eps = keywords["norm_eps"].cast<double>();
  return parameters;
}

cpu::BiFusionInputs inputs_of(const py::kwargs& keywords) {
  const Tensor visible(keywords["visible"]);
  cpu::BiFusionInputs inputs;
  inputs.dtype = visible.dtype();
  inputs.channels_last = keywords["channels_last"].cast<bool>();
  inputs.batch = visible.size(0);
  inputs.pixels = visible.size(2) * visible.size(3);
  inputs.visible = visible.data();
  inputs.infrared = data_of(keywords, "infrared");
  return inputs;
}

}  // namespace

void bind_bi_fusion(py::module_& module) {
  module.def("bi_fusion", [](const py::kwargs& keywords) {
    run_on_cpu(cpu::bi_fusion, parameters_of(keywords), inputs_of(keywords),
               data_of<float>(keywords, "statistics"), data_of(keywords, "out"));
  });
  module.def("bi_fusion_train", [](const py::kwargs& keywords) {
    run_on_cpu(cpu::bi_fusion_train, parameters_of(keywords), inputs_of(keywords),
               data_of<float>(keywords, "statistics"), data_of(keywords, "convolved"),
               data_of(keywords, "out"));
  });
  module.def("bi_fusion_backward", [](const py::kwargs& keywords) {
    const cpu::BiFusionParameters parameters = parameters_of(keywords);
    cpu::BiFusionGradients gradients;
    gradients.visible = data_of(keywords, "grad_visible");
    gradients.infrared = data_of(keywords, "grad_infrared");
    gradients.weights = data_of<float>(keywords, "grad_weights");
    gradients.conv_weights = data_of<float>(keywords, "grad_conv_weights");
    gradients.norm_scale = data_of<float>(keywords, "grad_norm_parameters");
    gradients.norm_bias = gradients.norm_scale + 2 * parameters.channels;
    run_on_cpu(cpu::bi_fusion_backward, parameters, inputs_of(keywords),
               data_of<float>(keywords, "statistics"), data_of(keywords, "convolved"),
               data_of(keywords, "grad"), data_of(keywords, "workspace"), gradients);
  });
}

}  // namespace ivyolo
