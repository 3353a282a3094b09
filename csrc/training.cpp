// The bindings of the parts of a training step that lie outside the network.
#include "cpu/training/training.h"

#include "tensor.h"

namespace ivyolo {

using namespace pybind11::literals;

void bind_training(py::module_& module) {
  module.def(
      "render_mosaics",
      [](Tensor atlas, Tensor colours, Tensor warps, Tensor quadrants, Tensor out) {
        const cpu::Mosaics mosaics{atlas.data<uint8_t>(), colours.data<float>(),
                                   warps.data<float>(),   quadrants.data<float>(),
                                   atlas.size(0),         atlas.size(1),
                                   atlas.size(2),         atlas.size(3)};
        run_on_cpu(cpu::render_mosaics, mosaics, out.data<float>(), out.size(2), out.size(3));
      },
      "atlas"_a, "colours"_a, "warps"_a, "quadrants"_a, "out"_a);
  module.def(
      "mean_bins",
      [](Tensor logits, Tensor out) {
        run_on_cpu(cpu::mean_bins, logits.dtype(), logits.data(), out.data<float>(),
                   logits.numel(1), logits.size(-1), logits.size(-1) / 4);
      },
      "logits"_a, "out"_a);
  module.def(
      "orthogonalise",
      [](Tensor flat, std::vector<int64_t> rows, std::vector<int64_t> columns,
         std::vector<float> scales, std::array<float, 3> coefficients, int steps, bool bfloat16) {
        const auto [a, b, c] = coefficients;
        run_on_cpu(cpu::orthogonalise, flat.data<float>(), rows, columns, scales,
                   cpu::NewtonSchulz{a, b, c, steps, bfloat16});
      },
      "flat"_a, "rows"_a, "columns"_a, "scales"_a, "coefficients"_a, "steps"_a, "bfloat16"_a);
}

}  // namespace ivyolo
