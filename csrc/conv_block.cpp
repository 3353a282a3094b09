// The bindings of the convolution block. ivyolo/ops/_conv_block_ops.py gives their arguments.
#include "cpu/layers/conv_block/conv_block.h"

#include "tensor.h"

namespace ivyolo {
namespace {

using namespace pybind11::literals;

// A tensor, and the elements from one of its pixels to the next and from one image to the next.
using Strided = std::tuple<Tensor, int64_t, int64_t>;

cpu::Maps maps_of(const Strided& strided) {
  const auto& [x, pixel_stride, image_stride] = strided;
  const int64_t size = x.dtype() == Dtype::kFloat32 ? 4 : 2;
  return {x.data<char>(), x.size(1), pixel_stride * size, image_stride * size};
}

cpu::Maps dense_maps(const Tensor& x) {
  return maps_of({x, x.size(1), x.size(1) * x.size(2) * x.size(3)});
}

// Only the first source may be upsampled, and never the last.
cpu::ConvBlock block_of(const std::vector<Strided>& sources, bool upsamples, const Tensor& weight,
                        const OptionalTensor& scale, const Tensor& bias, int stride, int activation,
                        double eps, const cpu::Maps& convolved, const Tensor& statistics) {
  cpu::ConvBlock block;
  const Tensor& last = std::get<0>(sources.back());
  const bool is_float = last.dtype() == Dtype::kFloat32;
  block.element = is_float ? cpu::plan::Element::kFloat32 : cpu::plan::Element::kBFloat16;
  int64_t inputs = 0;
  for (const Strided& source : sources) {
    inputs += block.sources.emplace_back(maps_of(source)).channels;
  }
  block.sources[0].upsampled = upsamples;
  block.batch = last.size(0), block.height = last.size(2), block.width = last.size(3);
  block.kernel_size = int(weight.size(3)), block.stride = stride;
  block.depthwise = weight.size(1) != inputs;
  block.weights = weight.data<float>();
  block.scale = data_or_null<float>(scale), block.bias = bias.data<float>();
  block.eps = eps;
  block.activation = cpu::plan::Activation(activation);
  block.convolved = convolved;
  block.statistics = statistics.data<float>();
  return block;
}

}  // namespace

void bind_conv_block(py::module_& module) {
  module.def(
      "conv_block",
      [](std::vector<Strided> sources, bool upsamples, Tensor weight, OptionalTensor scale,
         Tensor bias, int stride, int activation, double eps, Tensor convolved, Tensor statistics,
         std::optional<Strided> residual, OptionalTensor running_mean, OptionalTensor running_var,
         OptionalTensor batches, double momentum, Tensor out) {
        const cpu::RunningStatistics running{data_or_null(running_mean), data_or_null(running_var),
                                             data_or_null<int64_t>(batches), momentum};
        run_on_cpu(cpu::conv_block,
                   block_of(sources, upsamples, weight, scale, bias, stride, activation, eps,
                            dense_maps(convolved), statistics),
                   residual ? maps_of(*residual) : cpu::Maps{}, running, dense_maps(out));
      },
      "sources"_a, "upsamples"_a, "weight"_a, "scale"_a, "bias"_a, "stride"_a, "activation"_a,
      "eps"_a, "convolved"_a, "statistics"_a, "residual"_a, "running_mean"_a, "running_var"_a,
      "batches"_a, "momentum"_a, "out"_a);
  module.def(
      "conv_block_backward",
      [](std::vector<Strided> sources, bool upsamples, Tensor weight, OptionalTensor scale,
         Tensor bias, int stride, int activation, double eps, Strided convolved, Tensor statistics,
         Strided grad, std::vector<OptionalTensor> grad_sources, OptionalTensor grad_weight,
         OptionalTensor grad_scale, Tensor grad_bias) {
        const cpu::ConvBlock block = block_of(sources, upsamples, weight, scale, bias, stride,
                                              activation, eps, maps_of(convolved), statistics);
        cpu::ConvBlockGradients gradients{block.sources, data_or_null<float>(grad_weight),
                                          data_or_null<float>(grad_scale), grad_bias.data<float>()};
        for (size_t i = 0; i < sources.size(); ++i) {
          if (grad_sources[i]) {
            gradients.sources[i] = dense_maps(*grad_sources[i]);
          } else {
            gradients.sources[i].data = nullptr;
          }
        }
        gradients.sources[0].upsampled = upsamples;
        run_on_cpu(cpu::conv_block_backward, block, maps_of(grad), gradients);
      },
      "sources"_a, "upsamples"_a, "weight"_a, "scale"_a, "bias"_a, "stride"_a, "activation"_a,
      "eps"_a, "convolved"_a, "statistics"_a, "grad"_a, "grad_sources"_a, "grad_weight"_a,
      "grad_scale"_a, "grad_bias"_a);
}

}  // namespace ivyolo
