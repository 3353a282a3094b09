// The bindings of batch norm with its SiLU. ivyolo/ops/_kernels.py states them with their types.
#include "cpu/layers/norm.h"

#include "tensor.h"

namespace ivyolo {

using namespace pybind11::literals;

void bind_norm(py::module_& module) {
  module.def(
      "batch_norm_silu",
      [](Tensor x, Tensor weight, Tensor bias, OptionalTensor running_mean,
         OptionalTensor running_var, OptionalTensor batches, Tensor out, Tensor statistics,
         double momentum, double eps) {
        const cpu::RunningStatistics running{data_or_null(running_mean), data_or_null(running_var),
                                             data_or_null<int64_t>(batches), momentum};
        run_on_cpu(cpu::batch_norm_silu, x.dtype(), x.data(), weight.data(), bias.data(), running,
                   out.data(), statistics.data(), x.numel() / x.size(1), x.size(1), eps);
      },
      "x"_a, "weight"_a, "bias"_a, "running_mean"_a, "running_var"_a, "batches"_a, "out"_a,
      "statistics"_a, "momentum"_a, "eps"_a);
  module.def(
      "batch_norm_silu_backward",
      [](Tensor grad, Tensor x, Tensor weight, Tensor bias, Tensor statistics, Tensor grad_x,
         Tensor grad_weight, Tensor grad_bias, int64_t grad_row_stride, double eps) {
        run_on_cpu(cpu::batch_norm_silu_backward, x.dtype(), grad.data(), x.data(), weight.data(),
                   bias.data(), statistics.data(), grad_x.data(), grad_weight.data(),
                   grad_bias.data(), x.numel() / x.size(1), x.size(1), grad_row_stride, eps);
      },
      "grad"_a, "x"_a, "weight"_a, "bias"_a, "statistics"_a, "grad_x"_a, "grad_weight"_a,
      "grad_bias"_a, "grad_row_stride"_a, "eps"_a);
}

}  // namespace ivyolo
